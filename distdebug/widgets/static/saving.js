// Keeps the dashboard's static copy in the notebook up to date.
// The kernel updates that output by its display id, but JupyterLab forgets display ids when the page is reloaded.

export async function keepCopySaved(model) {
  const context = model.widget_manager?.context; // only JupyterLab and Notebook 7 have one
  if (!context) return;
  await context.ready;
  const write = () => {
    const { data, metadata } = model.get("static_copy");
    if (!data) return;
    for (const { outputs } of context.model.cells) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        const output = outputs.get(index);
        if (output.metadata.distdebug === metadata.distdebug && output.data["text/html"] !== data["text/html"]) {
          outputs.set(index, { output_type: "display_data", data, metadata });
        }
      }
    }
  };
  model.on("change:static_copy", write);
  write();
}
