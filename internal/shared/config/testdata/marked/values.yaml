anything: MARKED-values-file
