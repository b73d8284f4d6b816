package fakek3s

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"
)

// The files of a server, in the data directory.
const (
	stateDB    = "server/db/state.db"
	etcdDir    = "server/db/etcd"
	etcdWAL    = etcdDir + "/member/wal"
	etcdDB     = etcdDir + "/member/snap/db"
	etcdName   = etcdDir + "/name"
	tombstone  = etcdDir + "/tombstone"
	resetFlag  = "server/db/reset-flag"
	tokenFile  = "server/token"
	passwdFile = "server/cred/passwd"
)

// What the files of datastores hold. The node looks for the key of the bootstrap data, as k3s does.
const (
	memberFormat = "/bootstrap/ cluster %d member %d\n"
	imageFormat  = "/bootstrap/ image %d\n"
)

const apiStartTime = 4 * time.Second

var errOtherToken = errors.New("bootstrap data already found and encrypted with different token")

// criticalKeys must be the same on a server that joins.
var criticalKeys = strings.Fields(`cluster-cidr service-cidr cluster-dns cluster-domain disable-cloud-controller
	disable-helm-controller disable-network-policy egress-selector-mode embedded-registry flannel-backend
	flannel-external-ip flannel-ipv6-masq secrets-encryption secrets-encryption-provider`)

func (p *process) startServer() error {
	return inOrder(p.readPasswords, p.startDatastore, p.checkToken, p.step("tokens"), p.writeTokens,
		p.pause(apiStartTime), p.startAPI, p.pause(time.Second), p.startKubelet)
}

func (p *process) readPasswords() error {
	agentToken, err := p.secret("agent-token")
	saved := strings.TrimSpace(read(p.data(tokenFile)))
	p.password = parseToken(cmp.Or(p.token, saved, rand.Text())).password
	p.agentPassword = cmp.Or(parseToken(agentToken).password, p.password)
	return err
}

// startDatastore decides as k3s does, which never looks for a live cluster.
func (p *process) startDatastore() error {
	if err := cmp.Or(p.diskErr(), os.RemoveAll(p.data(resetFlag))); err != nil {
		return err
	}
	if exists(p.data(tombstone)) {
		p.logf("sets its etcd aside for the tombstone")
		if err := p.setEtcdAside(); err != nil {
			return err
		}
	}
	clusterInit := p.key("cluster-init") == "true"
	switch {
	case exists(p.data(etcdWAL)):
		return inOrder(p.resumeEtcd, p.awaitEtcd)
	case p.url != "" && p.token != "":
		return inOrder(p.joinEtcd, p.awaitEtcd)
	case p.url != "" && clusterInit:
		return errors.New("token is required to join a cluster")
	case clusterInit:
		return inOrder(p.initEtcd, p.awaitEtcd)
	}
	return p.startSQLite()
}

func (p *process) setEtcdAside() error {
	return os.Rename(p.data(etcdDir), p.data(fmt.Sprint(etcdDir, "-old-", p.World.next())))
}

// ownAuthority is for a new cluster. k3s takes the CAs that it finds.
func (p *process) ownAuthority() *authority {
	if a := p.World.authorities[read(p.data("server/tls/server-ca.crt"))]; a != nil {
		return a
	}
	return p.World.newAuthority(p.now())
}

// listen puts the cluster's CAs in place, and opens the supervisor's port.
func (p *process) listen(ca *authority) error {
	if err := p.step("certificates")(); err != nil {
		return err
	}
	for _, file := range ca.files() {
		path, want := p.data(file[0]), file[1]
		have := read(path)
		other := p.World.authorities[have]
		newer := other != nil && other.certificate.NotBefore.After(ca.certificate.NotBefore)
		if torn := exists(path) && !strings.HasSuffix(have, "-----\n"); torn || newer {
			return fmt.Errorf("%s newer than datastore and could cause a cluster outage", file[0])
		}
		if err := p.write(path, want); err != nil {
			return err
		}
	}
	p.ca, p.authority, p.listening = ca, ca, true
	return p.write(p.path(adminKubeconfig), ca.kubeconfig(adminHost))
}

// openSQLite returns what state.db holds, or nil if there is none, and listens.
func (p *process) openSQLite() (*image, error) {
	if !exists(p.data(stateDB)) {
		return nil, p.listen(p.ownAuthority())
	}
	from := p.World.imageIn(p.data(stateDB))
	switch {
	case from == nil:
		return nil, errors.New("file is not a database")
	case from.content().password != p.password:
		return nil, errOtherToken
	}
	return from, p.listen(from.content().ca)
}

// takeOver returns the cluster that goes on from a SQLite file. Copies of the file keep what it has now.
func (p *process) takeOver(from *image) *Cluster {
	switch {
	case from == nil:
		return p.newCluster(content{ca: p.ca, password: p.password, objects: map[objectKey]*object{}}, nil)
	case from.frozen != nil:
		return p.newCluster(from.frozen.clone(), from.cluster)
	}
	from.frozen = new(from.cluster.clone())
	return from.cluster
}

func (p *process) startSQLite() error {
	from, err := p.openSQLite()
	if err != nil {
		return err
	}
	if err := p.step("sqlite")(); err != nil {
		return err
	}
	p.cluster = p.takeOver(from)
	return p.writeSynced(p.data(stateDB), p.World.newImage(p.cluster, nil))
}

// initEtcd starts an etcd of one member, with what SQLite has. The bootstrap data comes last.
func (p *process) initEtcd() error {
	from, err := p.openSQLite()
	if err != nil {
		return err
	}
	name, err := p.memberName()
	if err != nil {
		return err
	}
	steps := []func() error{p.checkAddress, p.step("etcd"), func() error { return p.writeEtcd("") }}
	if from != nil {
		rename := func() error { return os.Rename(p.data(stateDB), p.data(stateDB+".migrated")) }
		steps = append(steps, p.step("migration"), rename)
	}
	if err := inOrder(append(steps, p.pause(time.Second), p.step("bootstrap data"))...); err != nil {
		return err
	}
	p.cluster = p.takeOver(from)
	return p.becomeMember(p.cluster.addMember(p.address, false), name)
}

func (p *process) memberName() (string, error) {
	return p.readOrCreate(p.data(etcdName), fmt.Sprintf("%s-%08x", p.node, p.World.next()))
}

func (p *process) checkAddress() error {
	if p.reach(p.address) != p.Machine {
		return fmt.Errorf("listen tcp %s:2380: bind: cannot assign requested address", p.address)
	}
	return nil
}

func (p *process) writeEtcd(db string) error {
	return cmp.Or(p.writeSynced(p.data(etcdDB), db), os.MkdirAll(p.data(etcdWAL), 0o700))
}

// becomeMember is a member's first start.
func (p *process) becomeMember(m *member, name string) error {
	if err := p.writeEtcd(fmt.Sprintf(memberFormat, p.cluster.ID, m.id)); err != nil {
		return err
	}
	m.name, m.process, p.member = name, p, m
	m.catchUp()
	return nil
}

// ownMember returns the one whose data is on this machine's disk.
func (p *process) ownMember() (*member, error) {
	var cluster, id int
	if _, err := fmt.Sscanf(read(p.data(etcdDB)), memberFormat, &cluster, &id); err != nil {
		return nil, errors.New("no bootstrap data found in datastore - " +
			"check server token value and verify datastore integrity")
	}
	return p.World.clusters[cluster-1].everMembers[id], nil
}

func (p *process) resumeEtcd() error {
	m, err := p.ownMember()
	if err != nil {
		return err
	}
	// The token is checked with the server to join, or else with this member's own copy, however old.
	ca, peer := m.cluster.ca, p.supervisorAt(p.serverAddress())
	confirmed := peer != nil && peer.ca == ca && peer.password == p.password
	if !confirmed && m.sealedWith != p.password {
		return errOtherToken
	}
	if err := cmp.Or(p.listen(ca), p.checkAddress()); err != nil {
		return err
	}
	name, err := p.memberName()
	if err != nil {
		return err
	}
	if p.address != m.address {
		return fmt.Errorf("this server is a not a member of the etcd cluster. Found [%s=%s], expect: %s=%s",
			m.name, m.peerURL(), name, peerURL(p.address))
	}
	// etcd knows a member by its ID, and publishes whatever name it is started with.
	p.cluster, p.member, m.process, m.name = m.cluster, m, p, name
	return nil
}

// fetchBootstrap does not retry: a joining server exits, and systemd starts it again.
func (p *process) fetchBootstrap() error {
	peer := p.supervisorAt(p.serverAddress())
	if peer == nil {
		return fmt.Errorf("failed to validate token: failed to get CA certs from %s", p.url)
	}
	if err := peer.ca.trustedBy(parseToken(p.token), p.now()); err != nil {
		return fmt.Errorf("failed to validate token: %w", err)
	}
	differs := slices.ContainsFunc(criticalKeys, func(key string) bool { return p.key(key) != peer.key(key) })
	switch {
	// Without the right agent token, k3s skips the comparison.
	case differs && peer.agentPassword == p.agentPassword:
		return errors.New("critical configuration value mismatch between servers")
	case peer.password != p.password:
		return errors.New("failed to bootstrap cluster data: not authorized")
	case peer.member == nil:
		return errors.New("failed to bootstrap cluster data: etcd disabled")
	}
	return p.listen(peer.ca)
}

func (p *process) joinEtcd() error {
	if err := inOrder(p.fetchBootstrap, p.checkAddress); err != nil {
		return err
	}
	name, err := p.memberName()
	if err != nil {
		return err
	}
	var m *member
	err = p.retry(func() (err error) {
		peer := p.supervisorAt(p.serverAddress())
		if peer == nil || peer.ca != p.ca || peer.member == nil || !peer.hasDatastore() {
			return errors.New("failed to get the members of etcd from " + p.url)
		}
		m, err = peer.cluster.addLearner(p, name)
		return err
	})
	if err != nil {
		return fmt.Errorf("etcd cluster join failed: %w", err)
	}
	if err := p.step("etcd")(); err != nil {
		return err
	}
	p.cluster = m.cluster
	return p.becomeMember(m, name)
}

// awaitEtcd returns once this member votes in a quorum, which may be never.
func (p *process) awaitEtcd() error {
	p.World.changed()
	return p.retry(func() error {
		switch {
		case !p.member.hasQuorum():
			return errors.New("etcd has no quorum")
		case p.member.learner:
			return errors.New("this server has not yet been promoted from learner to voting member")
		}
		p.etcdUp = true
		p.member.catchUp()
		return nil
	})
}

// checkToken compares with the datastore itself, now that it can be read.
func (p *process) checkToken() error {
	c := p.cluster
	if c.password != p.password {
		return errOtherToken
	}
	// A rotation that was cut short has left a password here that the datastore has never had.
	inFile, _, _ := strings.Cut(read(p.data(passwdFile)), ",")
	if exists(p.data(passwdFile)) && !p.World.hasSealed(inFile) {
		return errors.New(passwdFile + " newer than datastore and could cause a cluster outage")
	}
	return nil
}

func (w *World) hasSealed(password string) bool {
	return slices.ContainsFunc(w.clusters, func(c *Cluster) bool {
		return c.password == password || slices.Contains(c.formerPasswords, password)
	})
}

func (p *process) writeTokens() error {
	prefix := "K10" + p.ca.hash + "::"
	return errors.Join(
		p.write(p.data(passwdFile), p.password+",server,server,k3s:server\n"),
		p.write(p.data(tokenFile), prefix+"server:"+p.password+"\n"),
		p.write(p.data("server/agent-token"), prefix+"node:"+p.agentPassword+"\n"),
	)
}

// rotateToken writes the files first, as k3s does, so they prove nothing about the datastore.
func (p *process) rotateToken(password string) error {
	if err := p.step("new token")(); err != nil {
		return err
	}
	p.password = password
	if err := inOrder(p.writeTokens, p.step("new seal")); err != nil {
		return err
	}
	if !p.hasDatastore() {
		return errNoQuorum
	}
	c := p.cluster
	c.password, c.formerPasswords = password, append(c.formerPasswords, c.password)
	p.logf("seals the datastore with a new token")
	p.World.changed()
	p.World.advance()
	return nil
}

func (p *process) startAPI() error {
	p.apiUp, p.ready = true, true
	p.logf("serves cluster %d", p.cluster.ID)
	p.World.changed()
	return nil
}

// hasDatastore reports whether this server can read and write its cluster now.
func (p *process) hasDatastore() bool {
	if p.member != nil {
		return p.etcdUp && p.member.hasQuorum()
	}
	return p.alive() && p.cluster != nil && p.hung&Etcd == 0
}

// serves reports whether its API does.
func (p *process) serves() bool { return p.alive() && p.apiUp && p.hung&API == 0 && p.hasDatastore() }

// content is what a datastore holds.
type content struct {
	ca *authority
	// password is the one that the bootstrap data is sealed with.
	password string
	objects  map[objectKey]*object
}

func (c content) clone() content {
	c.objects = maps.Clone(c.objects)
	return c
}

// An image is a datastore in one file. That of SQLite follows its cluster until k3s is next started on it.
type image struct {
	cluster *Cluster
	frozen  *content
}

func (i *image) content() *content { return cmp.Or(i.frozen, &i.cluster.content) }

// newImage returns the text of its file.
func (w *World) newImage(c *Cluster, frozen *content) string {
	w.images = append(w.images, &image{c, frozen})
	return fmt.Sprintf(imageFormat, len(w.images)-1)
}

// imageIn returns nil for a file that holds none.
func (w *World) imageIn(path string) *image {
	var i uint
	if _, err := fmt.Sscanf(read(path), imageFormat, &i); err != nil || i >= uint(len(w.images)) {
		return nil
	}
	return w.images[i]
}
