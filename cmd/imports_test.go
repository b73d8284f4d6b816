// Package cmd_test holds the rules of what may import what.
package cmd_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestImportRules(t *testing.T) {
	const module = "github.com/prole-image/prole-image/"
	for from, forbidden := range map[string][]string{
		"cmd/prole-image":     {module + "firstboot", module + "internal/lab", "k8s.io/client-go"},
		"cmd/prole-firstboot": {module + "imagebuild", module + "internal/lab", "k8s.io/client-go/kubernetes"},
		// The stand-in shares no code with the product, or it would agree with its mistakes.
		"internal/lab/standin": {module},
	} {
		cmd := exec.Command("go", "list", "-deps", module+from)
		cmd.Env = append(os.Environ(), "GOOS=linux")
		out, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		for pkg := range strings.FieldsSeq(string(out)) {
			for _, prefix := range forbidden {
				if strings.HasPrefix(pkg, prefix) && pkg != module+from {
					t.Errorf("%s imports %s", from, pkg)
				}
			}
		}
	}
}
