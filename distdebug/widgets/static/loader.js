// The widget's entry point. anywidget imports it from a blob URL, against which `import "./dom.js"` cannot resolve.
// So the other modules come in the model, and each gets a blob URL of its own, to which its importers are pointed.

const RELATIVE_IMPORT = /^(import .* from )"\.\/(.+)";$/gm;

async function importModule(entry, sources) {
  const urls = {};
  const link = (name) => {
    const source = sources[name].replace(RELATIVE_IMPORT, (_, head, other) => `${head}"${link(other)}";`);
    return (urls[name] ??= URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  };
  return import(link(entry)).finally(() => Object.values(urls).forEach((url) => URL.revokeObjectURL(url)));
}

export default {
  // This runs even if the dashboard's cell is never scrolled into view. It must not wait, since anywidget gives up on it.
  initialize({ model }) {
    importModule("saving.js", model.get("modules")).then(({ keepCopySaved }) => keepCopySaved(model));
  },
  async render({ model, el }) {
    const { dashboard } = await importModule("dashboard.js", model.get("modules"));
    el.append(dashboard(model));
  },
};
