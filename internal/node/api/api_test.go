//go:build linux

package api

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/prole-image/prole-image/internal/node/admit"
)

func TestServingEndsWhileTheStepsAreHeldUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := Snapshot{Admit: &admit.Server{}, Probed: time.Now()}
		before := s.Serving()
		time.Sleep(time.Minute)
		if !before || s.Serving() {
			t.Errorf("serving is %t after the probe, and %t a minute later", before, s.Serving())
		}
	})
}
