package manifest

import (
	"testing"

	"github.com/prole-image/prole-image/internal/shared/config"
)

func TestNobodyBacksUpAnotherDatabaseByHand(t *testing.T) {
	var plain, scheduled, external Manifest
	scheduled.Backups = new(config.Backups)
	external.K3s.Server = config.K3sKeys{"datastore-endpoint": {Items: []string{"postgres://db/k3s"}}}
	if !plain.BackedUpByHand() || scheduled.BackedUpByHand() || external.BackedUpByHand() {
		t.Error("only a cluster with its own datastore and no schedule is backed up by hand")
	}
}
