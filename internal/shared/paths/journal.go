package paths

const (
	// Journal is where journald keeps what outlasts a boot. On a flashed node it is bound from JournalSource.
	Journal       = "/var/log/journal"
	JournalSource = DataDir + "/journal"
	// JournalBoots, in either, lists the ID of each boot that has written there, the latest last.
	JournalBoots = "boots"
)
