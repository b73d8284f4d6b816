package reason

// The codes of AreaCluster.
const (
	NoServer       Code = "no-server"
	ServerStarting Code = "server-starting"
	Electing       Code = "electing"
	TooFewServers  Code = "too-few-servers"
	NeedsApproval  Code = "needs-approval"
	Revoked        Code = "revoked"
	NameTaken      Code = "name-taken"
	NoSlot         Code = "no-seat"
	SlotsEmpty     Code = "seats-empty"
	Removed        Code = "removed"
	OtherCluster   Code = "other-cluster"
	TwoClusters    Code = "two-clusters"
	CAChanged      Code = "ca-changed"
	TokenExpired   Code = "token-expired"
	NodeDeleted    Code = "node-deleted"
	ServerMoved    Code = "server-moved"
	TokenDrift     Code = "token-drift"
	DatastoreLost  Code = "datastore-lost"
	NoQuorum       Code = "no-quorum"
	NotPinned      Code = "not-pinned"
	ClockSkew      Code = "clock-skew"
	TokenBehind    Code = "token-behind"
	RenewalWaiting Code = "renewal-waiting"
	RestartWaiting Code = "restart-waiting"

	ChangeOnTrial Code = "change-on-trial"
	ChangeUndone  Code = "change-undone"
	ConfigBehind  Code = "config-behind"
	RestoreFailed Code = "restore-failed"
	NotAdopted    Code = "not-adopted"

	AddonFailed      Code = "addon-failed"
	AddonsUnreadable Code = "addons-unreadable"
	AddonsDiffer     Code = "addons-differ"
)

// `status` puts the name of the machine that has the reason in place of NODE, so any other machine has another word.
// No step here gives a cluster up: one machine cannot know what is on the others' disks.
var cluster = []Reason{
	{NoServer, AreaCluster, "No server of this cluster answers.",
		"Power on its servers, and see what `prole-image status` says about them. A first server needs an image of " +
			"the role init or auto, from the same prole.key. Where multicast is filtered, list a server under peers."},
	{ServerStarting, AreaCluster, "The cluster is there, but no server can enrol this node yet.",
		"Wait. If it lasts, see what `prole-image status` says about the servers."},
	{Electing, AreaCluster, "The node is making sure that no cluster exists, and that it is its turn to found one.",
		"Wait. If it lasts, see what `prole-image status` says about the machine that goes first."},
	{TooFewServers, AreaCluster, "Too few machines are ready to found a cluster with this many servers.",
		"Power on more machines that have a data disk, or lower servers and build again."},
	{NeedsApproval, AreaCluster, "The node waits for the operator's approval.",
		"Run `prole-image approve NODE`."},
	{Revoked, AreaCluster, "The image on this card has been revoked.",
		"Build the image again, and flash the card with it. If the card holds volumes too, copy those off first."},
	{NameTaken, AreaCluster, "The cluster knows this name with another key, as after a lost data disk.",
		"If that node's data disk still works, fit it. If this machine replaces the node, run " +
			"`prole-image approve NODE`. Otherwise give it another name under nodes."},
	{NoSlot, AreaCluster, "The cluster has all its servers.",
		"To replace a dead one, run `prole-image remove` for it and then `prole-image approve NODE`. Otherwise flash an agent image."},
	{SlotsEmpty, AreaCluster, "The cluster has fewer servers than its config asks for.",
		"Power on another machine that may be a server. " +
			"For a removed server's seat that machine waits, until `prole-image approve` is run with its name."},
	{Removed, AreaCluster, "This machine has been removed from its cluster.",
		"Power it off, or bring it back with `prole-image approve NODE`. Its volumes stay on the data disk."},
	{OtherCluster, AreaCluster, "The only servers that answer belong to another cluster made with the same key.",
		"Power on this node's own servers. To move it to the other cluster, run `prole-firstboot reset` on it, " +
			"which keeps its volumes. A card whose image names this cluster also needs a new image."},
	{TwoClusters, AreaCluster, "Two clusters on this network share one key. Neither is changed, and new machines wait.",
		"Decide which to keep, and run `prole-image pin` with the name of one of its machines. If the other holds " +
			"nothing that you need, run `prole-firstboot reset --force` on each of its machines, and reboot them."},
	{CAChanged, AreaCluster, "k3s's certificate authority has changed, so the node enrols again.",
		"Wait; its old certificates are set aside on the data disk."},
	{TokenExpired, AreaCluster, "The join token has run out, so the node enrols again.",
		"Wait; the node goes on by itself."},
	{NodeDeleted, AreaCluster, "This machine's Node was deleted, so it registers again.",
		"Wait. To remove a machine for good, run `prole-image remove NODE`."},
	{ServerMoved, AreaCluster, "The server has a new address, so the node enrols again.",
		"Wait. A fixed address for the server avoids the interruption."},
	{TokenDrift, AreaCluster, "The server token in k3s's data differs from the one that k3s is started with.",
		"A server that has missed `prole-image token rotate` mends this by itself. After k3s's own command, put the new token in /etc/rancher/k3s/prole-token and /var/lib/rancher/k3s/server/token on every server; each goes on by itself."},
	{DatastoreLost, AreaCluster, "This server's datastore is gone, and it will not start an empty cluster in its place.",
		"If the cluster has other servers, power them on, and run `prole-image remove NODE` and then `approve NODE`. " +
			"If no server has the datastore, use `prole-image restore`."},
	{NoQuorum, AreaCluster, "Too few servers are up for etcd to work. This one is left running.",
		"Power on the other servers, and keep this one's data disk: it holds the cluster. If they are gone for good, " +
			"use `prole-image restore`; without a backup, k3s's own `--cluster-reset` makes this server the only one."},
	{NotPinned, AreaCluster, "This machine is of another cluster than prole.lock names.",
		"If your cluster is another, power its servers on. To work with this one instead, run `prole-image pin NODE`."},
	{ClockSkew, AreaCluster,
		"This machine's clock and a server's are far apart, and nothing shows which is right. Neither is changed.",
		"Correct the wrong one with `timedatectl set-time`, or give the machines an NTP server."},
	{TokenBehind, AreaCluster, "This server has an old server token, and may not restart k3s to take the new one.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image token rotate --force`."},
	{RenewalWaiting, AreaCluster,
		"k3s's certificates will soon run out, and this server may not restart k3s to renew them.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image reboot NODE --force`."},
	{RestartWaiting, AreaCluster,
		"An address of this server has changed, and it may not restart k3s to take the new one.",
		"Bring the other servers up; it goes on by itself. With only two, run `prole-image reboot NODE --force`."},
	{ChangeOnTrial, AreaCluster,
		"A change of `apply` is on trial on this node. Unless it is confirmed in time, the node undoes it.",
		"Wait. If `prole-image apply` was interrupted, run it again once the node has undone the change."},
	{ChangeUndone, AreaCluster, "The node has undone a change of `apply`.",
		"Read `prole-image logs NODE`, mend the config, and run `prole-image apply` again."},
	{ConfigBehind, AreaCluster, "The cluster has a newer config, which this node cannot take by itself.", "Run `prole-image apply`."},
	{RestoreFailed, AreaCluster, "k3s has not taken the backup's datastore. The node tries again.",
		"Read `prole-image logs NODE`. Another `prole-image restore` replaces this one."},
	{NotAdopted, AreaCluster, "This machine runs its k3s as before, and is not a member of ours yet.",
		"Run `prole-firstboot install` on a server of its cluster, with a bundle of the role auto."},

	{AddonFailed, AreaCluster, "An add-on has failed. `prole-image status` lists it with the cause.",
		"Mend the cause; it goes on by itself. With kubectl, edit or delete an object that it waits for, or create one that the API refuses."},
	{AddonsUnreadable, AreaCluster, "This server cannot read or store the cluster's add-ons.",
		"Wait; it tries again. If it lasts, read `prole-image logs NODE`."},
	{AddonsDiffer, AreaCluster, "This card has other add-ons than the cluster, and they are not installed.",
		"Run `prole-image apply`."},
}
