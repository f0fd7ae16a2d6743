# Run scripts/release first: it makes dist/migrate, which needs no shell and no shared library.
FROM scratch
COPY dist/migrate /usr/local/bin/migrate
# Creates the folder in which a plan keeps the changes of a large site step.
WORKDIR /tmp
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/migrate"]
