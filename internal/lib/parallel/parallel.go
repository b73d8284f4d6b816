// Package parallel shares numbered tasks among a few goroutines.
package parallel

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// Each does the tasks from 0 to count-1, and stops at the first error. Every goroutine
// calls newState once, for the buffers that it keeps from task to task.
func Each[State any](ctx context.Context, workers, count int, newState func() State,
	do func(ctx context.Context, state State, task int) error) error {
	var taken atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range min(workers, count) {
		group.Go(func() error {
			state := newState()
			for ctx.Err() == nil {
				task := int(taken.Add(1)) - 1
				if task >= count {
					return nil
				}
				if err := do(ctx, state, task); err != nil {
					return err
				}
			}
			return context.Cause(ctx)
		})
	}
	return group.Wait()
}
