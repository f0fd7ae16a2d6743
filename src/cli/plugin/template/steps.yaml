steps:
  - name: "@NAME@"
    plugin: @WASM@
    config:
      prefix: /registry/configmaps/
      label: example.com/migrated
      value: "yes"
