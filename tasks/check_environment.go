package tasks

import "strconv"

func (c *Checker) environment(key string, e *Environment) {
	c.image(key+".image", &e.Image)
	c.each(key+".setup", e.Setup, argument)
	c.each(key+".preload", e.Preload, moduleName)
	if e.Workdir != "" {
		c.settled(key+".workdir", e.Workdir, workdir)
	}
	c.optional(key+".user", e.User, userName)
	c.variables(key+".env", e.Env)
	isolation(c.value(key+".isolation", string(e.Isolation)))
	c.network(key+".network", e.Network)
	if e.Harness != nil {
		c.fail(key+".harness", "only a worker sets it; name the image under agent.image")
	}
	l := e.Limits
	cpus(c.value(key+".limits.cpus", strconv.FormatFloat(l.CPUs, 'g', -1, 64)))
	for _, limit := range []struct {
		name   string
		amount int64
	}{{"memory", l.Memory}, {"disk", l.Disk}, {"disk_rate", l.DiskRate}, {"processes", l.Processes}, {"output", l.Output}, {"changes", l.Changes}} {
		if limit.amount != 0 || limit.name != "disk_rate" {
			limitFields[limit.name].read(c.value(key+".limits."+limit.name, strconv.FormatInt(limit.amount, 10)))
		}
	}
}

func (c *Checker) network(key string, n Network) {
	for _, destination := range n.Allow {
		c.settled(key+".allow", destination, allowed)
	}
}

func (c *Checker) image(key string, image *Image) {
	c.optional(key, image.Ref, imageRef)
	c.optional(key+".debian", image.Debian, suiteName)
	c.each(key+".packages", image.Packages, packageName)
	c.optional(key+".target", image.Target, argument)
	c.variables(key+".args", image.Args)
	for _, digest := range []string{image.Archive, image.Dir, image.Context} {
		if digest != "" {
			c.blob(key, digest, -1)
		}
	}
	sources := 0
	for _, source := range []string{image.Ref, image.Debian, image.Archive, image.Dir, image.Dockerfile} {
		if source != "" {
			sources++
		}
	}
	switch {
	case sources > 1:
		c.fail(key, "it names several sources; keep one")
	case len(image.Packages) > 0 && sources > 0 && image.Debian == "":
		c.fail(key, "only a Debian image takes packages")
	case image.Dockerfile == "" && (image.Context != "" || image.Target != "" || len(image.Args) > 0):
		c.fail(key, "context, args and target belong to a Dockerfile")
	}
}
