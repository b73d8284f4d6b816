package reason

// The codes of AreaSystem.
const (
	CgroupsMissing Code = "cgroups-missing"
	ModuleMissing  Code = "module-missing"
	K3sMissing     Code = "k3s-missing"
	K3sVersion     Code = "k3s-version"
	K3sStarting    Code = "k3s-starting"
	K3sFailed      Code = "k3s-failed"
	K3sStopped     Code = "k3s-stopped"
	K3sUnhealthy   Code = "k3s-unhealthy"
	PackagesFailed Code = "packages-failed"
	NoAnswer       Code = "no-answer"
	StepFailed     Code = "step-failed"
)

var system = []Reason{
	{CgroupsMissing, AreaSystem, "The kernel lacks a cgroup controller that k3s needs.",
		"After `prole-firstboot install`, reboot. Otherwise remove cgroup_disable= from the kernel command line, or use another kernel."},
	{ModuleMissing, AreaSystem, "The kernel lacks a module that k3s needs.",
		"Install the kernel's modules (linux-modules-extra on Ubuntu), or reboot if the kernel was just updated."},
	{K3sMissing, AreaSystem, "The node has no working k3s binary.",
		"If the image was built with --k3s at-boot, give the node a way to the internet. Otherwise flash the card again."},
	{K3sVersion, AreaSystem, "The card's k3s is of another version than the cluster's, which cannot be had.",
		"Give the node a way to the internet, or set k3s.version to the cluster's, build again and flash the card."},
	{K3sStarting, AreaSystem, "k3s is starting.",
		"Wait. If it lasts, read `prole-image logs NODE`."},
	{K3sFailed, AreaSystem, "k3s exits each time that it starts.",
		"Correct what its error names, most often a key under k3s, with `prole-image apply` or a new card. " +
			"`prole-image logs NODE` has the rest."},
	{K3sStopped, AreaSystem, "k3s was stopped by hand, and is left so.",
		"Start it with systemctl, or reboot."},
	{K3sUnhealthy, AreaSystem, "k3s does not answer.",
		"The node restarts it, at growing intervals. If that does not help, read `prole-image logs NODE`."},
	{PackagesFailed, AreaSystem, "The extra packages could not be installed yet.",
		"Check their names and the node's way to the internet; it tries again by itself."},
	{NoAnswer, AreaSystem, "The machine was found, and then did not give its status.",
		"It may be shutting down. Ask again, and check its power and its cable."},
	{StepFailed, AreaSystem, "A boot step failed, and is being tried again.",
		"Read `prole-image logs NODE`, or `journalctl -u prole-firstboot` on the node."},
}
