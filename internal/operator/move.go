package operator

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// Move has a machine move its data to a disk, and waits until it runs from there. A healthy member is waited for until
// it is so again. The answer has a Device once the disks have been switched, even with an error.
func (o *Operator) Move(ctx context.Context, p protocol.Peer, disk protocol.Disk, how Rolling,
) (moved protocol.Moved, _ error) {
	name, back := p.Hello.Name, o.backAsBefore(ctx, p)
	err := o.do(ctx, how, task{
		// The lock need not outlast a long copy: the rule sees a server that is down.
		peer: p, why: "a move of its data", down: o.Project.Config.Drain.Timeout + how.Timeout,
		begin: func(ctx context.Context) (err error) {
			how.Tell("Draining, copying and comparing. A large disk takes hours, and the node goes on if you hang up.")
			claim := protocol.Claim{Disk: disk.Name, Fingerprint: disk.Fingerprint}
			moved, err = protocol.MoveData.CallWithin(ctx, protocol.MoveTimeout, o.Credential, p, claim)
			// On a tailnet the machine is out of reach meanwhile.
			if _, cut := errors.AsType[*net.OpError](err); err == nil || cut && o.Tailnet != nil {
				return nil
			}
			next := "`prole-image logs " + name + "` says whether it has moved; if not, run this again"
			if protocol.Refused(err) {
				next = "remove the cause, and run this again. " +
					"A file that cannot be read has to be deleted or replaced on the node first"
			}
			return hint.With(fmt.Errorf("move the data of %s: %w", name, err), "%s", next)
		},
		await: func(ctx context.Context) error {
			how.Tell("Waiting for " + name)
			return awaitBack(ctx, name, how.Timeout, func(ctx context.Context) error {
				_, s, err := o.findAgain(ctx, p)
				if err != nil {
					return err
				}
				if s.DataDisk != "/dev/"+disk.Name {
					return fmt.Errorf("it has not mounted %s; `prole-image logs %s` says why", disk.Name, name)
				}
				moved.Device = s.DataDisk
				return back(ctx, s)
			})
		},
	})
	return moved, err
}
