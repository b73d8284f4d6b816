package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/operator"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// claimAndMove is `claim --move`.
func claimAndMove(ctx context.Context, ui *ui, op *operator.Operator, node, name string, yes bool,
	how operator.Rolling,
) error {
	machine, disk, err := chooseDisk(ctx, ui, op, protocol.ListReplacements, node, name, "cannot take the data")
	if errors.Is(err, protocol.ErrUnknownCall) {
		return hint.With(fmt.Errorf("the release on %s has no --move", node), "run `prole-image apply` first")
	} else if err != nil {
		return err
	}
	if disk.Caution != "" {
		ui.warn(disk.Caution)
	}
	ui.say("The node is drained, and is down while its data is copied there and compared. The old disk is not erased.")
	if err := ui.consent(ctx, yes, "Erase it, and move the data?"); err != nil {
		return err
	}
	moved, err := op.Move(ctx, machine, disk, how)
	if moved.Device == "" {
		return err
	}
	fmt.Fprintf(ui.stdout, "%s is now the data disk of %s, with all its data.\n", name, node)
	if moved.Unmarked {
		ui.warn("the old disk took no mark. The node passes it over, but without the new disk beside it, " +
			"a freshly flashed machine would not: unplug it now, and erase it before any other use")
	}
	switch {
	case err != nil:
	case moved.Aside != "":
		ui.next("the old data is still in %s on the node; delete it when you like", moved.Aside)
	default:
		ui.next("unplug the old disk when you like. It still holds the node's secrets: erase it before you pass it on")
	}
	return err
}
