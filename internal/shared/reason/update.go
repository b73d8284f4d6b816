package reason

// The codes of OS updates.
var (
	UpdatesPending = AreaHealth.code("updates-pending", "OS packages have updates.",
		"Install them with `prole-image update`, or set updates.window.")
	RebootNeeded = AreaHealth.code("reboot-needed", "An update needs a reboot to take effect.",
		"Run `prole-image update NODE`, which checks the boot files first.")
	UpdateNoMirror = AreaHealth.code("update-no-mirror", "The node cannot fetch its updates.",
		"Check its way to the mirror, its clock and its apt sources, and run `prole-image update NODE`.")
	UpdateNoRoom = AreaHealth.code("update-no-room", "The node has no room for its updates.",
		"Delete files or unused packages there, and run `prole-image update NODE`.")
	UpdateFailed = AreaHealth.code("update-failed", "An update has failed.",
		"Read `prole-image logs NODE`, fix the cause, and run `prole-image update NODE` before any reboot.")
	UpdateWaiting = AreaHealth.code("update-waiting", "The node cannot update itself in its window.",
		"Fix the cause. It tries again by itself, and `prole-image update NODE` needs no window.")
)
