package admit

import (
	"context"
	"fmt"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func (s *Server) History(ctx context.Context) (protocol.History, error) {
	cluster, err := loadCluster(ctx, s.Client)
	return cluster.History, err
}

// Hardware leaves out the nodes that have been removed.
func Hardware(ctx context.Context, s *Server) (protocol.Hardware, error) {
	records, err := nodeRecords(ctx, s.Client)
	all := protocol.Hardware{}
	for name, rec := range records {
		if !rec.Removed {
			all[name] = rec.IDs
		}
	}
	return all, err
}

// ClaimApply gives an operator the apply lock, provided that nobody has begun another since they looked.
func (s *Server) ClaimApply(ctx context.Context, operator string, lock protocol.ApplyLock) error {
	_, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		h := &c.History
		switch {
		case h.Issued == lock.RevisionRef:
		case h.Issued != lock.After || lock.Number <= h.Issued.Number:
			return overtaken(*h)
		case h.By != operator && s.now().Before(h.Until):
			return fmt.Errorf("%s is applying revision %d, and has the apply lock for %v more",
				h.By, h.Issued.Number, h.Until.Sub(s.now()))
		default:
			h.Issued, h.By, h.At = lock.RevisionRef, operator, s.now()
		}
		h.Until = s.now().Add(lock.For)
		return nil
	})
	return err
}

// EndApply gives the lock back.
func (s *Server) EndApply(ctx context.Context, lock protocol.ApplyLock) error {
	_, err := updateCluster(ctx, s.Client, func(c *clusterRecord) error {
		h := &c.History
		if h.Issued != lock.RevisionRef {
			return overtaken(*h)
		}
		h.Until = time.Time{}
		if lock.Content != "" {
			h.Current, h.Content = lock.RevisionRef, lock.Content
		}
		return nil
	})
	return err
}

func overtaken(h protocol.History) error {
	return fmt.Errorf("%s has meanwhile begun revision %d", h.By, h.Issued.Number)
}
