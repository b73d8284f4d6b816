// Package flash writes an image to disks.
//
// Opening the image and the targets makes every check, and changes nothing.
// Only Write does. When unsure, it stops and says why.
package flash

import (
	"context"
	"sync"
)

// Stage is what is being done to a target.
type Stage string

// The stages. A target ends in Done or Failed.
const (
	Writing   Stage = "writing"
	Verifying Stage = "verifying"
	Done      Stage = "done"
	Failed    Stage = "failed"
)

// Options adjusts Write.
type Options struct {
	// SkipVerify leaves out the test of a target's capacity, and the reading back.
	SkipVerify bool
	// Progress, if set, is told how many of the image's Used bytes a stage has
	// dealt with on the target with this index. It is never called concurrently.
	Progress func(target int, stage Stage, done int64)
}

// Write erases the targets and puts the image on them, from one read of it. It
// returns an error or nil for each target; one that fails does not stop the rest.
func Write(ctx context.Context, image *Image, targets []*Target, o Options) []error {
	errs := make([]error, len(targets))
	source := newFeed(image, len(targets), !o.SkipVerify)
	var reporting sync.Mutex
	var jobs sync.WaitGroup
	for i, target := range targets {
		j := &job{Target: target, image: image, feed: source, queue: source.queues[i], verifies: !o.SkipVerify}
		j.report = func(stage Stage, done int64) {
			if o.Progress != nil {
				reporting.Lock()
				defer reporting.Unlock()
				o.Progress(i, stage, done)
			}
		}
		jobs.Go(func() { errs[i] = j.run(ctx) })
	}
	source.run(ctx)
	jobs.Wait()
	return errs
}
