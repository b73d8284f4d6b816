package reason

var (
	CgroupsMissing = AreaSystem.code("cgroups-missing", "The kernel lacks a cgroup controller that k3s needs.",
		"After `prole-firstboot install`, reboot. "+
			"Otherwise remove cgroup_disable= from the kernel command line, or use another kernel.")
	ModuleMissing = AreaSystem.code("module-missing", "The kernel lacks a module that k3s needs.",
		"Install the kernel's modules (linux-modules-extra on Ubuntu), or reboot if the kernel was just updated.")
	K3sMissing = AreaSystem.code("k3s-missing", "The node has no working k3s binary.",
		"If the image was built with --k3s at-boot, give the node a way to the internet. "+
			"Otherwise flash the boot disk again.")
	K3sVersion = AreaSystem.code("k3s-version",
		"The image's k3s is of another version than the cluster's, which cannot be had.",
		"Give the node a way to the internet, or set k3s.version to the cluster's, build again and flash the boot "+
			"disk.")
	K3sStarting = AreaSystem.code("k3s-starting", "k3s is starting.",
		"Wait. If it lasts, read `prole-image logs NODE`.")
	K3sFailed = AreaSystem.code("k3s-failed", "k3s exits each time that it starts.",
		"Correct what its error names, most often a key under k3s, with `prole-image apply` or a new image. "+
			"`prole-image logs NODE` has the rest.")
	K3sStopped = AreaSystem.code("k3s-stopped", "k3s was stopped by hand, and is left so.",
		"Start it with systemctl, or reboot.")
	ShuttingDown = AreaSystem.code("shutting-down", "The machine is stopping its pods, and then powers off.",
		"Wait. It returns by itself when it is powered on.")
	K3sUnhealthy = AreaSystem.code("k3s-unhealthy", "k3s does not answer.",
		"The node restarts it, at growing intervals. If that does not help, read `prole-image logs NODE`.")
	PackagesFailed = AreaSystem.code("packages-failed", "The extra packages could not be installed yet.",
		"Check their names and the node's way to the internet; it tries again by itself.")
	HostSettingFailed = AreaSystem.code("host-setting-failed", "A host setting of the config is not in force.",
		"Correct or remove it, and run `prole-image apply`. `prole-image logs NODE --unit UNIT` says why a unit fails.")
	NoAnswer = AreaSystem.code("no-answer", "The machine was found, and then did not give its status.",
		"It may be shutting down. Ask again, and check its power and its cable.")
	StepFailed = AreaSystem.code("step-failed", "A boot step failed, and is being tried again.",
		"Read `prole-image logs NODE`, or `journalctl -u prole-firstboot` on the node.")
)
