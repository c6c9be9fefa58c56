# The keys of a job file's `environment`. Without an image, it is Debian with bash and Python.
workdir: /work
limits: {memory: 512MiB}
