version: "2"
run:
  build-tags: [e2e, vm]
linters:
  default: standard
  enable: [bodyclose, errorlint, lll, misspell, nilerr, unconvert, unparam, usestdlibvars]
  settings:
    lll: {line-length: 120, tab-width: 4}
  exclusions:
    # Errors from Close in a defer and from printing to a terminal have no remedy.
    presets: [std-error-handling]
    rules:
      # A struct tag cannot be wrapped, and these are the text of the config's schema.
      - {linters: [lll], source: 'doc:"'}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
