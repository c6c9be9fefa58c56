package image

import (
	"encoding/json"
	"io"
	"path"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	maxJSON       = 16 << 20
	maxIndexDepth = 8
)

var platform = v1.Platform{OS: "linux", Architecture: "amd64"}

// stageOf starts from an OCI image's config and layers.
func (b *build) stageOf(file *v1.ConfigFile, layers []layer) (*stage, error) {
	config := Config{Env: map[string]string{}, User: file.Config.User}
	if file.Config.WorkingDir != "" {
		config.Workdir = path.Join("/", file.Config.WorkingDir)
	}
	for _, pair := range file.Config.Env {
		if name, value, ok := strings.Cut(pair, "="); ok && name != "" {
			config.Env[name] = value
		}
	}
	st := b.newStage(config, layers...)
	if st.triggers = file.Config.OnBuild; len(file.Config.Shell) > 0 {
		st.shell = file.Config.Shell
	}
	return st, st.check()
}

func checkPlatform(file *v1.ConfigFile) error {
	if file.OS != "" && file.OS != platform.OS || file.Architecture != "" && file.Architecture != platform.Architecture {
		return failf("it is for %s/%s; name an image for %s", file.OS, file.Architecture, platform)
	}
	return nil
}

// choose picks the one image for our platform from an index.
func choose(offered []v1.Descriptor) (v1.Hash, error) {
	var others []string
	var unlabelled []v1.Hash
	for _, d := range offered {
		switch p := d.Platform; {
		case p == nil:
			if len(unlabelled) == 0 || unlabelled[0] != d.Digest { // one image may have several tags
				unlabelled = append(unlabelled, d.Digest)
			}
		case p.Satisfies(platform) && (p.Variant == "" || p.Variant == "v1"):
			return d.Digest, nil
		default:
			others = append(others, p.String())
		}
	}
	if len(unlabelled) == 1 {
		return unlabelled[0], nil
	} else if len(unlabelled) > 1 {
		return v1.Hash{}, failf("it holds several images; save one alone")
	}
	return v1.Hash{}, failf("it has no image for %s, only for %v", platform, others)
}

// load opens the output of `docker save`, or an OCI layout, as a tar.
func (b *build) load(digest string) (*stage, error) {
	file, err := b.blob(digest)
	if err != nil {
		return nil, err
	}
	archive, err := readTree(file)
	if err != nil {
		return nil, err
	}
	saved, err := findSaved(archive)
	if err != nil {
		return nil, err
	}
	var config v1.ConfigFile
	if err := readJSON(archive, saved.Config, &config); err != nil {
		return nil, err
	}
	if err := checkPlatform(&config); err != nil {
		return nil, err
	}
	layers := make([]layer, len(saved.Layers))
	for i, name := range saved.Layers {
		packed := archive.find(name)
		if !packed.isFile() {
			return nil, failf("its layer %s is missing; save the image again", name)
		}
		layers[i], err = b.cached(layerName(digest, name), func(tar io.Writer) error { return unpack(tar, packed.open()) })
		if err != nil {
			return nil, during(name, err)
		}
	}
	return b.stageOf(&config, layers)
}

// savedImage names an image's files in an archive.
type savedImage struct {
	Config string
	Layers []string
}

func findSaved(archive *node) (saved savedImage, err error) {
	if archive.find("manifest.json") != nil {
		var all []savedImage
		if err := readJSON(archive, "manifest.json", &all); err != nil {
			return saved, err
		} else if len(all) == 1 {
			return all[0], nil
		} else if archive.find("index.json") == nil {
			return saved, failf("it holds %d images; save one alone", len(all))
		}
	} else if archive.find("index.json") == nil {
		return saved, failf("it has neither manifest.json nor index.json; name the output of `docker save`, not of `docker export`, or unpack it and write {dir: PATH}")
	}
	blobPath := func(h v1.Hash) string { return path.Join("blobs", h.Algorithm, h.Hex) }
	for name, depth := "index.json", 0; depth < maxIndexDepth; depth++ {
		var document struct {
			Manifests, Layers []v1.Descriptor
			Config            *v1.Descriptor
		}
		if err := readJSON(archive, name, &document); err != nil {
			return saved, err
		}
		if document.Config != nil {
			for _, d := range document.Layers {
				saved.Layers = append(saved.Layers, blobPath(d.Digest))
			}
			saved.Config = blobPath(document.Config.Digest)
			return saved, nil
		}
		next, err := choose(document.Manifests)
		if err != nil {
			return saved, err
		}
		name = blobPath(next)
	}
	return saved, failf("its indexes are nested too deep")
}

func readJSON(archive *node, name string, value any) error {
	file := archive.find(name)
	if file == nil {
		return failf("%s is missing; save the image again", name)
	}
	text, err := file.head(maxJSON)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, value); err != nil {
		return failf("%s is damaged: %v", name, err)
	}
	return nil
}
