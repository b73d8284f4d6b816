package site

import (
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"net/url"
	"strings"
	"time"
)

// Base publishes image as the newest release of a named base for a board, with
// its checksum, and returns its URL. Each call makes a later release.
func (s *Site) Base(name, board string, image []byte) string {
	s.t.Helper()
	s.mu.Lock()
	s.releases++
	n := s.releases
	s.mu.Unlock()
	day := time.Date(2026, time.June, 1+7*n, 0, 0, 0, 0, time.UTC)

	vendor, release, _ := strings.Cut(name, "-")
	switch {
	case vendor == "raspios":
		return s.raspios(release, day, image)
	case vendor == "ubuntu" && board != "x86":
		// Only the newest point release is listed, and its directory has no date.
		dir := "https://cdimage.ubuntu.com/releases/" + release + "/release/"
		return s.ubuntu(dir, fmt.Sprintf("ubuntu-%s.%d-preinstalled-server-arm64+raspi.img.xz", release, n), image)
	case vendor == "ubuntu":
		codename := map[string]string{"24.04": "noble", "26.04": "resolute"}[release]
		dir := "https://cloud-images.ubuntu.com/releases/" + codename + "/release"
		file := "ubuntu-" + release + "-server-cloudimg-amd64.img"
		s.ubuntu(dir+"/", file, image)
		return s.ubuntu(dir+day.Format("-20060102/"), file, image)
	case name == "debian-cloud":
		return s.debian("trixie", 13, fmt.Sprintf("%s-%d", day.Format("20060102"), 2500+n), image)
	case name == "debian-cloud-12":
		return s.debian("bookworm", 12, fmt.Sprintf("%s-%d", day.Format("20060102"), 2500+n), image)
	}
	s.t.Fatalf("the site knows no base %q", name)
	return ""
}

func (s *Site) raspios(release string, day time.Time, image []byte) string {
	codename, arch, ok := strings.Cut(release, "-")
	if !ok {
		arch = "arm64"
	}
	line := "raspios_lite_" + arch
	if codename == "bookworm" {
		line = "raspios_oldstable_lite_" + arch
	}
	// The directory is often dated a day after the file.
	dir := fmt.Sprintf("https://downloads.raspberrypi.com/%s/images/%[1]s-%s/",
		line, day.AddDate(0, 0, 1).Format(time.DateOnly))
	file := fmt.Sprintf("%s-raspios-%s-%s-lite.img.xz", day.Format(time.DateOnly), codename, arch)
	s.Put(dir+file, image)
	s.Put(dir+file+".sha256", fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(image), file))
	s.Put(dir+file+".torrent", []byte("not the image"))
	return dir + file
}

func (s *Site) ubuntu(dir, file string, image []byte) string {
	other := strings.Replace(file, "server", "desktop", 1)
	s.Put(dir+file, image)
	s.Put(dir+"SHA256SUMS", fmt.Appendf(nil, "%x *%s\n%x *%s\n", sha256.Sum256(nil), other, sha256.Sum256(image), file))
	return dir + file
}

func (s *Site) debian(codename string, number int, build string, image []byte) string {
	publish := func(dir, suffix string) string {
		dir = "https://cloud.debian.org/images/cloud/" + codename + "/" + dir + "/"
		file := fmt.Sprintf("debian-%d-generic-amd64%s.qcow2", number, suffix)
		other := strings.Replace(file, "generic", "genericcloud", 1)
		s.Put(dir+file, image)
		s.Put(dir+"SHA512SUMS",
			fmt.Appendf(nil, "%x  %s\n%x  %s\n", sha512.Sum512(image), file, sha512.Sum512(nil), other))
		return dir + file
	}
	publish("latest", "")
	return publish(build, "-"+build)
}

// K3sFiles are the files of a release for one architecture.
type K3sFiles struct {
	// Arch is amd64, arm64 or arm.
	Arch   string
	Binary []byte
	// Airgap may be nil.
	Airgap []byte
}

const k3sReleases = "https://github.com/k3s-io/k3s/releases/"

// K3s publishes a release. As on GitHub, each file redirects to another host.
func (s *Site) K3s(version string, arches ...K3sFiles) {
	publish := func(name string, data []byte) (sumLine string) {
		stored := "https://release-assets.githubusercontent.com/" + version + "/" + name
		s.Put(stored, data)
		s.Redirect(k3sReleases+"download/"+version+"/"+name, stored+"?sig=temporary")
		return fmt.Sprintf("%x  %s\n", sha256.Sum256(data), name)
	}
	for _, files := range arches {
		var sums string
		if files.Airgap != nil {
			sums = publish("k3s-airgap-images-"+files.Arch+".tar.zst", files.Airgap)
		}
		sums += publish("k3s"+map[string]string{"arm64": "-arm64", "arm": "-armhf"}[files.Arch], files.Binary)
		publish("sha256sum-"+files.Arch+".txt", []byte(sums))
	}
}

// Channel points a k3s channel at a version.
func (s *Site) Channel(name, version string) {
	s.Redirect("https://update.k3s.io/v1-release/channels/"+name, k3sReleases+"tag/"+url.QueryEscape(version))
}
