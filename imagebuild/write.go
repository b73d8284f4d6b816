package imagebuild

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/image/output"
)

// createOutput comes first, so that nobody waits for a download to learn that it cannot be written.
func (b *build) createOutput(context.Context) (err error) {
	b.out, err = output.Create(b.Output)
	return err
}

// saveProject comes before the plan, which needs the key and the epoch that won
// if two first builds run at once.
func (b *build) saveProject(context.Context) error {
	b.Project.Lock.Stamp(time.Now())
	return b.Project.Save(b.Log, b.Output)
}

func (b *build) epoch() time.Time {
	return cmp.Or(b.Epoch, b.Project.Lock.Stamp(time.Now())).UTC()
}

func (b *build) write(ctx context.Context) error {
	fmt.Fprintf(b.Log, "Writing %s for %s (%s), role %s\n", b.Output, b.Board.Name, b.arch, b.Role)
	err := b.image.Apply(ctx, b.Changes, b.epoch())
	if err == nil {
		err = b.image.Wipe(ctx)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", b.Output, err)
	}
	return nil
}

func (b *build) verify(context.Context) error {
	if err := b.image.Verify(b.Changes); err != nil {
		return fmt.Errorf("verify %s: %w", b.Output, err)
	}
	return nil
}

func (b *build) rename(ctx context.Context) error {
	used, err := b.image.Used()
	if err != nil {
		return fmt.Errorf("map the used blocks of %s: %w", b.Output, err)
	}
	return b.out.Commit(ctx, used, b.Progress)
}
