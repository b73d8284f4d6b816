package reason

// The codes of AreaStorage.
const (
	DataOnSD           Code = "data-on-sd"
	DataOnRemovable    Code = "data-on-removable"
	DataNotDurable     Code = "data-not-durable"
	DataUnknownDevice  Code = "data-unknown-device"
	DataDiskMissing    Code = "data-disk-missing"
	DataDiskChoice     Code = "data-disk-choice"
	DataDiskForeign    Code = "data-disk-foreign"
	DataDiskUnusable   Code = "data-disk-unusable"
	DataDiskDamaged    Code = "data-disk-damaged"
	DataDiskReadOnly   Code = "data-disk-read-only"
	DataDiskFull       Code = "data-disk-full"
	DataDiskSettling   Code = "data-disk-settling"
	DataInTheWay       Code = "data-in-the-way"
	DataNotMoved       Code = "data-not-moved"
	MountMissing       Code = "mount-missing"
	BootDiskUnwritable Code = "boot-disk-unwritable"
	StateFromNewerNode Code = "state-too-new"
)

var storage = []Reason{
	{DataOnSD, AreaStorage, "Data would be kept on an SD card, so k3s is not started.",
		"Plug in an SSD or a hard disk; a new node goes on by itself. To accept the wear, set storage.allow-sd. " +
			"If the message names a path, put that on a disk, with its files."},
	{DataOnRemovable, AreaStorage, "Data would be kept on removable USB media, which may be an SD card in a reader.",
		"Use an SSD or a hard disk. To erase a spare stick and keep the data there, " +
			"run `prole-image claim NODE DISK`. " +
			"If the stick holds this node's data already, set storage.allow-sd instead."},
	{DataNotDurable, AreaStorage, "Data would be kept in memory, and lost at the next boot.",
		"Put that path on a disk."},
	{DataUnknownDevice, AreaStorage, "The device under a required path cannot be identified.",
		"Put that path on a plain disk, LVM, LUKS, md or btrfs."},
	{DataDiskMissing, AreaStorage, "This node's data disk is not there.",
		"Check its cable and power; the node goes on by itself. Only if the disk is dead, fit another and run " +
			"`prole-image claim NODE DISK`, which starts the node anew, without its volumes."},
	{DataDiskChoice, AreaStorage, "The node will not choose a data disk by itself.",
		"Unplug any disk that you want to keep. Then `prole-image claim --all` erases and uses " +
			"each waiting machine's " +
			"one disk, and `prole-image claim NODE DISK` one of several."},
	{DataDiskForeign, AreaStorage, "The data disk belongs to another cluster, and is left alone.",
		"To keep that node, flash the card with an image from its own prole.key. To erase it with its volumes, " +
			"run `prole-image claim NODE DISK`."},
	{DataDiskUnusable, AreaStorage, "The data disk cannot be formatted or mounted.",
		"Check the disk, its cable and its power. A disk named in storage.data needs an ext4, xfs or btrfs filesystem."},
	{DataDiskDamaged, AreaStorage, "The data disk's filesystem has faults that are not safe to repair unasked.",
		"Copy the disk first if its data matters. Then log in and run fsck on it; " +
			"the node goes on by itself afterwards."},
	{DataDiskReadOnly, AreaStorage, "The data disk is read-only.",
		"Look for I/O errors with `journalctl -k`, check the cable and power, and reboot."},
	{DataDiskFull, AreaStorage, "The data disk is full.",
		"Free some space, for example with `k3s crictl rmi --prune`."},
	{DataDiskSettling, AreaStorage, "The node is giving slow disks time to appear before it chooses one.",
		"Wait; the node goes on by itself."},
	{DataInTheWay, AreaStorage, "Mounting the data disk would hide files that are already there.",
		"Log in and move them to another directory; the node goes on by itself."},
	{DataNotMoved, AreaStorage, "A directory of cluster data cannot be moved to the data disk yet. Nothing is lost.",
		"Remove the cause that the message names. The node tries again within an hour, and at a reboot."},
	{MountMissing, AreaStorage, "A required mount is missing.",
		"Connect its disk or start its server; the node goes on by itself. Otherwise correct storage.mounts."},
	{BootDiskUnwritable, AreaStorage, "The boot disk is read-only or full. The node runs on from its data disk.",
		"Free some space on it. If it is read-only, the card is worn out: flash a new one, " +
			"and the same node returns, " +
			"unless its data is on that card too."},
	{StateFromNewerNode, AreaStorage, "The node's stored state was written by a newer release, and is left alone.",
		"Run the program of that release or a later one. Flashing the card does that, but erases data that is on it."},
}
