package prompt

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
)

func TestConfirm(t *testing.T) {
	for _, c := range []struct {
		typed               string
		fallback, yes, fail bool
	}{
		{typed: "y\n", yes: true},
		{typed: " YES \r\n", yes: true},
		{typed: "\n"},
		{typed: "\n", fallback: true, yes: true},
		{typed: "no\n", fallback: true},
		{typed: "yep\nn\n", fallback: true},
		{typed: "y", fallback: true, fail: true},
	} {
		yes, err := New(strings.NewReader(c.typed), io.Discard).Confirm(t.Context(), "Go on?", c.fallback)
		if yes != c.yes || (err != nil) != c.fail {
			t.Errorf("%+v: got %v, %v", c, yes, err)
		}
	}
}

func TestAskEndsWithItsContext(t *testing.T) {
	in, keyboard := io.Pipe()
	defer keyboard.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := New(in, io.Discard).Ask(ctx, "Name?", "pi"); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
