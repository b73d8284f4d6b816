//go:build linux

// Command demo forms a virtual cluster from built images, shows it, and takes it down.
package main

import (
	"fmt"
	"os"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/scenario"
)

func main() {
	if os.Getenv(scenario.K3sEnv) == "" {
		fmt.Printf("The images get a stand-in for k3s that runs upstream Kubernetes; %s=FILE uses a real k3s.\n",
			scenario.K3sEnv)
	}
	if err := lab.Run("demo", os.Stdout, func(t lab.T) { scenario.New(t, "").Demo() }); err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}
