package reason

var (
	DataOnSD = AreaStorage.code("data-on-sd", "Data would be kept on an SD card, so k3s is not started.",
		"Plug in an SSD or a hard disk; a new node goes on by itself. To accept the wear, set storage.allow-sd. "+
			"If the message names a path, put that on a disk, with its files.")
	DataOnRemovable = AreaStorage.code("data-on-removable",
		"Data would be kept on removable USB media, which may be an SD card in a reader.",
		"Use an SSD or a hard disk. To erase a spare stick and keep the data there, run "+
			"`prole-image claim NODE DISK`. "+
			"If the stick holds this node's data already, set storage.allow-sd instead.")
	DataNotDurable = AreaStorage.code("data-not-durable", "Data would be kept in memory, and lost at the next boot.",
		"Put that path on a disk.")
	DataUnknownDevice = AreaStorage.code("data-unknown-device",
		"The device under a required path cannot be identified.",
		"Put that path on a plain disk, LVM, LUKS, md or btrfs.")
	DataDiskMissing = AreaStorage.code("data-disk-missing", "This node's data disk is not there.",
		"Check its cable and power; the node goes on by itself. Only if the disk is dead, fit another and run "+
			"`prole-image claim NODE DISK`, which starts the node anew, without its volumes.")
	DataDiskChoice = AreaStorage.code("data-disk-choice", "The node will not choose a data disk by itself.",
		"Unplug any disk that you want to keep. Then `prole-image claim --all` erases and uses each waiting "+
			"machine's one disk, and `prole-image claim NODE DISK` one of several.")
	DataDiskForeign = AreaStorage.code("data-disk-foreign",
		"The data disk belongs to another cluster, and is left alone.",
		"To keep that node, flash the boot disk with an image from its own prole.key. "+
			"To erase it with its volumes, run `prole-image claim NODE DISK`.")
	DataDiskUnusable = AreaStorage.code("data-disk-unusable", "The data disk cannot be formatted or mounted.",
		"Check the disk, its cable and its power. "+
			"A disk named in storage.data needs an ext4, xfs or btrfs filesystem.")
	DataDiskDamaged = AreaStorage.code("data-disk-damaged",
		"The data disk's filesystem has faults that are not safe to repair unasked.",
		"Copy the disk first if its data matters. Then log in and run fsck on it; "+
			"the node goes on by itself afterwards.")
	DataDiskReadOnly = AreaStorage.code("data-disk-read-only", "The data disk is read-only.",
		"Look for I/O errors with `prole-image logs NODE --kernel`, check the cable and power, and reboot. "+
			"`prole-image claim NODE DISK --move` replaces a failing disk.")
	DataDiskFull = AreaStorage.code("data-disk-full", "The data disk is full.",
		"Free some space, for example with `k3s crictl rmi --prune`.")
	DataDiskSettling = AreaStorage.code("data-disk-settling",
		"The node is giving slow disks time to appear before it chooses one.",
		"Wait; the node goes on by itself.")
	DataInTheWay = AreaStorage.code("data-in-the-way",
		"Mounting the data disk would hide files that are already there.",
		"Log in and move them to another directory; the node goes on by itself.")
	DataNotMoved = AreaStorage.code("data-not-moved",
		"A directory of cluster data cannot be moved to the data disk yet. Nothing is lost.",
		"Remove the cause that the message names. The node tries again within an hour, and at a reboot.")
	MountMissing = AreaStorage.code("mount-missing", "A required mount is missing.",
		"Connect its disk or start its server; the node goes on by itself. Otherwise correct storage.mounts.")
	BootDiskUnwritable = AreaStorage.code("boot-disk-unwritable",
		"The boot disk is read-only or full. The node runs on from its data disk.",
		"Free some space on it. If it is read-only, it is worn out: flash a new one, and the same node returns, "+
			"unless its data is on that disk too.")
	StateFromNewerNode = AreaStorage.code("state-too-new",
		"The node's stored state was written by a newer release, and is left alone.",
		"Run the program of that release or a later one. "+
			"Flashing the boot disk does that, but erases data that is on it.")
)
