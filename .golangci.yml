version: "2"
run:
  build-tags: [e2e]
linters:
  default: standard
  enable: [bodyclose, errorlint, misspell, nilerr, unconvert, unparam, usestdlibvars]
  exclusions:
    # Errors from Close in a defer and from printing to a terminal have no remedy.
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
