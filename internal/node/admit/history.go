package admit

import (
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

// History returns the cluster's record of `apply`.
func (d *Server) History(ctx context.Context) (protocol.History, error) {
	cluster, err := d.cluster(ctx)
	return cluster.History, err
}

// ClaimApply gives an operator the turn, provided that nobody has begun another since they looked.
func (d *Server) ClaimApply(ctx context.Context, operator string, turn protocol.ApplyLock) error {
	_, err := update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		h := &c.History
		switch {
		case h.Issued == turn.RevisionRef:
		case h.Issued != turn.After || turn.Number <= h.Issued.Number:
			return overtaken(*h)
		case h.By != operator && d.now().Before(h.Until):
			return fmt.Errorf("%s is applying revision %d, and has the turn for %v more", h.By, h.Issued.Number, h.Until.Sub(d.now()))
		default:
			h.Issued, h.By, h.At = turn.RevisionRef, operator, d.now()
		}
		h.Until = d.now().Add(turn.For)
		return nil
	})
	return err
}

// EndApply ends a turn.
func (d *Server) EndApply(ctx context.Context, turn protocol.ApplyLock) error {
	_, err := update(ctx, d.Client, clusterRecordName, func(c *clusterRecord) error {
		h := &c.History
		if h.Issued != turn.RevisionRef {
			return overtaken(*h)
		}
		if h.Until = (time.Time{}); turn.Content != "" {
			h.Current, h.Content = turn.RevisionRef, turn.Content
		}
		return nil
	})
	return err
}

func overtaken(h protocol.History) error {
	return fmt.Errorf("%s has meanwhile begun revision %d", h.By, h.Issued.Number)
}
