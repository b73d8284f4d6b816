//go:build linux

package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab"
	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/lab/scenario"
)

// fast makes a native node's clock run faster, to shorten the waits of a node that is alone in its decision.
var fast = []string{"-speed", "8"}

// newScene is for a scenario without VMs, and runs it beside the others.
func newScene(t *testing.T, settings string) *scenario.Scene {
	t.Helper()
	needLab(t)
	parallel(t, 1)
	s := scenario.New(t, settings)
	s.Timeout = 6 * time.Minute
	return s
}

func needLab(t *testing.T) {
	t.Helper()
	labtest.Root(t)
	for _, tool := range []string{"ip", "nft", "dnsmasq"} {
		labtest.Tool(t, tool)
	}
	if _, err := lab.ToolsDir(); err != nil {
		labtest.Lacking(t, "the lab's Kubernetes programs")
	}
}

func wantContains(t *testing.T, what, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(got, want) {
			t.Errorf("%s lacks %q:\n%s", what, want, got)
		}
	}
}

func wantInOrder(t *testing.T, what, got string, wants ...string) {
	t.Helper()
	rest := got
	for _, want := range wants {
		var found bool
		_, rest, found = strings.Cut(rest, want)
		if !found {
			t.Errorf("%s lacks %q in the order %q:\n%s", what, want, wants, got)
			return
		}
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func nodeUID(s *scenario.Scene, name string) string {
	s.T.Helper()
	return s.MustKubectl("get", "node", name, "-o", "jsonpath={.metadata.uid}")
}

func toJSON[T any](t *testing.T, value T) string {
	t.Helper()
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func fromJSON[T any](t *testing.T, path string) (value T) {
	t.Helper()
	if err := json.Unmarshal([]byte(readFile(t, path)), &value); err != nil {
		t.Fatal(err)
	}
	return value
}
