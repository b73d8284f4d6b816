package reason

// The findings about a machine.
var (
	UnderVoltage = AreaHealth.code("under-voltage", "The board's supply has dropped too low, which damages data.",
		"Use the official power supply and a short cable, and give USB disks a powered hub.")
	TooHot = AreaHealth.code("too-hot", "The processor is so hot that it slows down, or soon will.",
		"Fit a heat sink or a fan, and let air reach it.")
	LowSpace = AreaHealth.code("low-space", "A filesystem is nearly full.",
		"Delete volumes that you no longer need, or move the data to a larger disk.")
	LowInodes = AreaHealth.code("low-inodes", "A filesystem has nearly run out of inodes.",
		"Find the volume that holds so many files, and delete some. `kubectl describe node NODE` lists its pods.")
	DiskErrors = AreaHealth.code("disk-errors", "A disk has had errors.",
		"Run `prole-image backup`, and check the disk's cable and power. If the errors go on, replace it "+
			"with `prole-image claim NODE DISK --move`.")
	USBResets = AreaHealth.code("usb-resets", "A disk's USB connection has been reset or lost.",
		"Try another cable, or a powered hub. Some adapters need usb-storage.quirks in kernel-args.")
	DiskWorn = AreaHealth.code("disk-worn", "A disk says that it is near the end of its life.",
		"Run `prole-image backup`, and replace the disk with `prole-image claim NODE DISK --move`.")
	DiskSlow = AreaHealth.code("disk-slow", "The data disk is too slow for etcd.",
		"Move pods that write much to other nodes, or give this server an SSD.")
	UncleanBoot = AreaHealth.code("unclean-boot", "The machine has lost its power or crashed.",
		"Read `prole-image logs NODE --kernel --boot -1`, and check its power. This ends after a day, or a reboot.")
	CertificateEnding = AreaHealth.code("certificate-ending",
		"A certificate of k3s ends soon, and the node has not renewed it.",
		"Check the node's clock, and run `prole-image reboot NODE`: k3s renews its certificates when it starts.")
	AuthorityEnding = AreaHealth.code("ca-ending", "A certificate authority of k3s ends soon. Nothing renews it.",
		"Run `prole-image backup`, and replace it with `k3s certificate rotate-ca` on a server.")
)

// The findings about the cluster.
var (
	QuorumAtRisk = AreaHealth.code("quorum-at-risk", "etcd can take fewer failures than the config asks for.",
		"Bring the missing servers back, or replace them. Until then, stop no other.")
	BackupOld    = AreaHealth.code("backup-old", "The cluster has no recent backup.", "Run `prole-image backup`.")
	VersionDrift = AreaHealth.code("version-drift", "The nodes run different versions.",
		"Run `prole-image upgrade` with the newest version for k3s, or `prole-image apply` for the node's program.")
	ConfigDrift = AreaHealth.code("config-drift", "The config is not the same everywhere.",
		"See the difference with `prole-image apply --dry-run`, and run `prole-image apply`.")
)

// The findings that only the operator's computer can make.
var (
	Silent = AreaHealth.code("silent", "This member of the cluster does not answer.",
		"Check its power and its cable.")
	NotJoined = AreaHealth.code("not-joined", "The machine has not joined yet.",
		"Wait. If it lasts, read `prole-image logs NODE`.")
	NotReady = AreaHealth.code("not-ready", "Kubernetes has this Node as not Ready.",
		"See why with `kubectl describe node NODE`.")
	OlderRelease = AreaHealth.code("older-release", "The node's release is too old to check its machine.",
		"Run `prole-image apply`.")
	ClockDiffers = AreaHealth.code("clock-differs", "The machine's clock differs from this computer's.",
		"If this computer's is right, give the machine a way to an NTP server.")
)
