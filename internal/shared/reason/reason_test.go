package reason

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the troubleshooting page")

const page = "../../../docs/troubleshooting.md"

// tables is the page from its first area on.
func tables() string {
	var text strings.Builder
	for area, name := range []string{AreaNetwork: "Network", AreaStorage: "Storage",
		AreaCluster: "Cluster", AreaSystem: "System", AreaHealth: "Findings of health"} {
		if name == "" {
			continue
		}
		if Area(area) != AreaHealth {
			name += fmt.Sprintf(": 1 long flash, %d short", area)
		}
		fmt.Fprintf(&text, "\n## %s\n\n| Code | Meaning | Next step |\n|---|---|---|\n", name)
		for _, r := range Table {
			if r.Area == Area(area) {
				fmt.Fprintf(&text, "| `%s` | %s | %s |\n", r.Code, r.Sentence, r.Next)
			}
		}
	}
	return text.String()
}

func TestTroubleshootingPageIsCurrent(t *testing.T) {
	data, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	intro, _, _ := strings.Cut(string(data), "\n## Network")
	if *update {
		err = os.WriteFile(page, []byte(intro+tables()), 0o644)
	} else if string(data) != intro+tables() {
		err = errors.New("the page is stale: run go test ./internal/shared/reason -update")
	}
	if err != nil {
		t.Error(err)
	}
}

func TestEveryCodeHasOneRow(t *testing.T) {
	rows := map[Code]int{}
	for _, r := range Table {
		rows[r.Code]++
		if !strings.HasSuffix(r.Sentence, ".") || !strings.HasSuffix(r.Next, ".") {
			t.Errorf("%s lacks a sentence or a next step", r.Code)
		}
	}
	if len(rows) != len(Table) {
		t.Errorf("%d codes for %d rows", len(rows), len(Table))
	}
}

func TestCodesSurviveWrapping(t *testing.T) {
	if !Is(fmt.Errorf("mount: %w", DataOnSD.Errorf("x")), DataOnSD) || Of(errors.New("x")).Code != StepFailed ||
		Is(nil, StepFailed) {
		t.Error("an error got the wrong code")
	}
	if Code("from-a-newer-node").Reason().Next == "" {
		t.Error("an unknown code has no next step")
	}
}
