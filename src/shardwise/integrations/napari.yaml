name: shardwise
display_name: shardwise
contributions:
  commands:
    - id: shardwise.get_reader
      title: Open OME-Zarr with shardwise
      python_name: shardwise.integrations.napari:get_reader
  readers:
    - command: shardwise.get_reader
      accepts_directories: true
      filename_patterns: ["*.zarr", "*.zarr/*", "*.zarr[?]*", "*.ozx", "*.ozx/*", "*.zip", "*.zip/*"]
