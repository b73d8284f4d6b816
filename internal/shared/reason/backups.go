package reason

// The findings about scheduled backups.
var (
	BackupFailed = AreaHealth.code("backup-failed", "The last scheduled backup has failed. The earlier ones are kept.",
		"Check that backups.to has room and lets root write; a server tries again within the hour. "+
			"Until then, `prole-image backup` takes one.")
	BackupLate = AreaHealth.code("backup-late", "A scheduled backup is overdue.",
		"See what `prole-image status` says about the servers. Until then, `prole-image backup` takes one.")
)
