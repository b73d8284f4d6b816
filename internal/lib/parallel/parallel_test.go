package parallel

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
)

func TestEachTaskIsDoneOnce(t *testing.T) {
	var states atomic.Int64
	done := make([]int, 100)
	err := Each(t.Context(), 3, len(done), func() int64 { return states.Add(1) },
		func(_ context.Context, _ int64, task int) error {
			done[task]++
			return nil
		})
	if err != nil || states.Load() != 3 || slices.Min(done) != 1 || slices.Max(done) != 1 {
		t.Errorf("%d workers did %v: %v", states.Load(), done, err)
	}
}

func TestAnErrorOrACancelStopsTheRest(t *testing.T) {
	failure := errors.New("failure")
	for _, byCancel := range []bool{false, true} {
		ctx, cancel := context.WithCancelCause(t.Context())
		last := -1
		err := Each(ctx, 1, 10, func() int { return 0 }, func(_ context.Context, _, task int) error {
			last = task
			if task == 4 && byCancel {
				cancel(failure)
			} else if task == 4 {
				return failure
			}
			return nil
		})
		cancel(nil)
		if !errors.Is(err, failure) || last != 4 {
			t.Errorf("cancel %v: stopped after task %d with %v", byCancel, last, err)
		}
	}
}
