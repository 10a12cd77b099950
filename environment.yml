# conda env create -f environment.yml, from the top of the checkout.
name: distdebug
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.10
  - pytorch >=2.9
  - anywidget >=0.9
  - click >=8.1
  - cloudpickle >=3.0
  - ipykernel >=6.17,!=7.0.*
  - ipywidgets >=8.1
  - jupyterlab >=4.1
  - matplotlib-base >=3.7
  - msgspec >=0.18
  - numpy >=1.23
  - nvidia-ml-py >=12.535
  - psutil >=6.0
  - pip
  - pip:
      # This adds distdebug, what its lessons need, and py-spy, whose conda package pip would not recognise.
      - --editable .[workshop]
