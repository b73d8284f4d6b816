package reason

// The codes of AreaCluster.
//
// `status` puts the name of the machine that has the reason in place of NODE, so any other machine has another word.
// No step here gives a cluster up: one machine cannot know what is on the others' disks.
var (
	NoServer = AreaCluster.code("no-server", "No server of this cluster answers.",
		"Power on its servers, and see what `prole-image status` says about them. A first server needs an image of "+
			"the role init or auto, from the same prole.key. Where multicast is filtered, list a server under peers.")
	ServerStarting = AreaCluster.code("server-starting", "The cluster is there, but no server can enrol this node yet.",
		"Wait. If it lasts, see what `prole-image status` says about the servers.")
	Electing = AreaCluster.code("electing",
		"The node is making sure that no cluster exists, and that it is the one to start it.",
		"Wait. If it lasts, see what `prole-image status` says about the machine that goes first.")
	TooFewServers = AreaCluster.code("too-few-servers",
		"Too few machines are ready to start a cluster with this many servers.",
		"Power on more machines that have a data disk, or lower servers and build again.")
	NeedsApproval = AreaCluster.code("needs-approval", "The node waits for the operator's approval.",
		"Run `prole-image approve NODE`.")
	Revoked = AreaCluster.code("revoked", "This machine's image has been revoked.",
		"Build the image again, and flash the boot disk with it. If that holds volumes too, copy those off first.")
	NameTaken = AreaCluster.code("name-taken",
		"The cluster knows this name with another key, as after a lost data disk.",
		"If that node's data disk still works, fit it. If this machine replaces the node, run "+
			"`prole-image approve NODE`. Otherwise give it another name, with `flash --name` or under nodes.")
	NameConflict = AreaCluster.code("name-conflict",
		"The boot disk's name and the entries under nodes disagree on which machine this is.",
		"Put the boot disk in the right machine, or flash it with another --name. Or correct nodes, build again and "+
			"flash: an entry needs no match.")
	NameKept = AreaCluster.code("name-kept",
		"The machine keeps the name on its data disk, though its boot disk was flashed with another.",
		"Flash the boot disk with that name, or with none. For the new name, run `prole-image remove NODE`, and "+
			"`prole-firstboot reset` on the machine, which keeps its volumes.")
	NoSlot = AreaCluster.code("no-seat", "The cluster has all its servers.",
		"To replace a dead one, run `prole-image remove` for it and then `prole-image approve NODE`. "+
			"Otherwise flash an agent image.")
	SlotsEmpty = AreaCluster.code("seats-empty", "The cluster has fewer servers than its config asks for.",
		"Power on another machine that may be a server. "+
			"For a removed server's slot that machine waits, until `prole-image approve` is run with its name.")
	Removed = AreaCluster.code("removed", "This machine has been removed from its cluster.",
		"Power it off, or bring it back with `prole-image approve NODE`. Its volumes stay on the data disk.")
	OtherCluster = AreaCluster.code("other-cluster",
		"The only servers that answer belong to another cluster made with the same key.",
		"Power on this node's own servers. To move it to the other cluster, run `prole-firstboot reset` on it, "+
			"which keeps its volumes. If its image names this cluster, it also needs a new image.")
	TwoClusters = AreaCluster.code("two-clusters",
		"Two clusters on this network share one key. Neither is changed, and new machines wait.",
		"Decide which to keep, and run `prole-image pin` with the name of one of its machines. If the other holds "+
			"nothing that you need, run `prole-firstboot reset --force` on each of its machines, and reboot them.")
	CAChanged = AreaCluster.code("ca-changed", "k3s's certificate authority has changed, so the node enrols again.",
		"Wait; its old certificates are set aside on the data disk.")
	TokenExpired = AreaCluster.code("token-expired", "The join token has run out, so the node enrols again.",
		"Wait; the node goes on by itself.")
	NodeDeleted = AreaCluster.code("node-deleted", "This machine's Node was deleted, so it registers again.",
		"Wait. To remove a machine for good, run `prole-image remove NODE`.")
	ServerMoved = AreaCluster.code("server-moved", "The server has a new address, so the node enrols again.",
		"Wait. A fixed address for the server avoids the interruption.")
	TokenDrift = AreaCluster.code("token-drift",
		"The server token in k3s's data differs from the one that k3s is started with.",
		"A server that has missed `prole-image token rotate` repairs this by itself. After k3s's own command, put "+
			"the new token in /etc/rancher/k3s/prole-token and /var/lib/rancher/k3s/server/token on every server; "+
			"each goes on by itself.")
	DatastoreLost = AreaCluster.code("datastore-lost",
		"This server's datastore is gone, and it will not start an empty cluster in its place.",
		"If the cluster has other servers, power them on, and run `prole-image remove NODE` and then "+
			"`approve NODE`. If no server has the datastore, use `prole-image restore`.")
	NoQuorum = AreaCluster.code("no-quorum", "Too few servers are up for etcd to work. This one is left running.",
		"Power on the other servers, and keep this one's data disk: it holds the cluster. If they are gone for "+
			"good, run `prole-image recover NODE`.")
	NotPinned = AreaCluster.code("not-pinned", "This machine is of another cluster than prole.lock names.",
		"If your cluster is another, power its servers on. To work with this one instead, run `prole-image pin NODE`.")
	ClockSkew = AreaCluster.code("clock-skew",
		"This machine's clock and a server's are far apart, and nothing shows which is right. Neither is changed.",
		"Correct the wrong one with `timedatectl set-time`, or give the machines an NTP server.")
	TokenBehind = AreaCluster.code("token-behind",
		"This server has an old server token, and may not restart k3s to take the new one.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image token rotate --force`.")
	RenewalWaiting = AreaCluster.code("renewal-waiting",
		"k3s's certificates will soon run out, and this server may not restart k3s to renew them.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image reboot NODE --force`.")
	RestartWaiting = AreaCluster.code("restart-waiting",
		"An address of this server has changed, and it may not restart k3s to take the new one.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image reboot NODE --force`.")
	ChangeOnTrial = AreaCluster.code("change-on-trial",
		"A change of `apply` is on trial on this node. Unless it is confirmed in time, the node undoes it.",
		"Wait. If `prole-image apply` was interrupted, run it again once the node has undone the change.")
	ChangeUndone = AreaCluster.code("change-undone", "The node has undone a change of `apply`.",
		"Read `prole-image logs NODE`, fix the config, and run `prole-image apply` again.")
	ConfigBehind = AreaCluster.code("config-behind",
		"The cluster has a newer config, which this node cannot take by itself.",
		"Run `prole-image apply`.")
	RestoreFailed = AreaCluster.code("restore-failed",
		"k3s has not taken the backup's datastore. The node tries again.",
		"Read `prole-image logs NODE`. Another `prole-image restore` replaces this one.")
	RecoveryFailed = AreaCluster.code("recovery-failed",
		"The cluster was not recovered from this server. Its datastore is as it was, and no other server was changed.",
		"Read `prole-image logs NODE`. Fix the cause and try again, name another server, or use `prole-image restore`.")
	NotAdopted = AreaCluster.code("not-adopted",
		"This machine runs its k3s as before, and is not a member of ours yet.",
		"Run `prole-firstboot install` on a server of its cluster, with a bundle of the role auto.")
	AddonFailed = AreaCluster.code("addon-failed",
		"An add-on has failed. `prole-image status` lists it with the cause.",
		"Fix the cause; it goes on by itself. "+
			"With kubectl, edit or delete an object that it waits for, or create one that the API refuses.")
	AddonsUnreadable = AreaCluster.code("addons-unreadable", "This server cannot read or store the cluster's add-ons.",
		"Wait; it tries again. If it lasts, read `prole-image logs NODE`.")
	AddonsDiffer = AreaCluster.code("addons-differ",
		"This machine's image has other add-ons than the cluster, and they are not installed.",
		"Run `prole-image apply`.")
)
