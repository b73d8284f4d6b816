package kubeconfig

import (
	"io/fs"
	"os"
)

// keepOwner has nothing to do, as a new file takes its rights from its directory.
func keepOwner(*os.File, fs.FileInfo) error { return nil }
