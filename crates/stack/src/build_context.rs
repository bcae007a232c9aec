//! The archive from which AWS builds the image of a pool of MicroVMs: a Dockerfile and the guest program.

use std::io::{self, Cursor, Write};

use muster_core::config::{Config, Pool};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::task::{START_SCRIPT, TOOLS_DIRECTORY, TRUST_CA};

const DEFAULT_DOCKERFILE: &str = include_str!("microvm.Dockerfile");

const GUEST: [(&str, &str); 9] = [
    ("dockerd.sh", include_str!("guest/dockerd.sh")),
    ("hooks.mjs", include_str!("guest/hooks.mjs")),
    ("main.sh", include_str!("guest/main.sh")),
    ("ready.sh", include_str!("guest/ready.sh")),
    ("s3.mjs", include_str!("guest/s3.mjs")),
    ("start.sh", START_SCRIPT),
    ("task.mjs", include_str!("guest/task.mjs")),
    ("trust-ca.sh", TRUST_CA),
    ("validate.sh", include_str!("guest/validate.sh")),
];

/// The only DNS resolver that a MicroVM's containers can reach.
const RESOLVER: &str = "169.254.169.253";

/// Returns the pool's whole Dockerfile. `own` is the text of its `dockerfile`, if it has one.
pub fn dockerfile(config: &Config, pool: &Pool, own: Option<&str>) -> String {
    let forge = config.forges[&pool.forge].capabilities();
    let program = &forge.runner_program;
    let runner_image = pool.runner_image.as_deref().unwrap_or(program.default_runner_image);
    let guest = format!("{TOOLS_DIRECTORY}/guest");
    let packages = (!pool.packages.is_empty()).then(|| {
        format!(
            "RUN apt-get update && apt-get install -y --no-install-recommends {} && rm -rf /var/lib/apt/lists/*",
            pool.packages.join(" ")
        )
    });
    let docker = pool.docker.then(|| {
        format!(
            "COPY buildkitd.toml /root/.docker/buildx/buildkitd.default.toml\n\
             ENV MUSTER_DOCKER=1 MUSTER_DOCKERD={guest}/dockerd.sh MUSTER_CGROUPS=/sys/fs/cgroup MUSTER_RESOLVER={RESOLVER}"
        )
    });
    let parts = [
        Some(own.unwrap_or(DEFAULT_DOCKERFILE).to_owned()),
        // Jobs run as root, because in a MicroVM `sudo` works for no other user.
        Some("USER root".into()),
        packages,
        Some(format!("COPY --from={runner_image} {} {TOOLS_DIRECTORY}/", program.path_in_runner_image)),
        Some(format!("COPY guest/ {guest}/\nRUN chmod +x {guest}/dockerd.sh")),
        docker,
        config.routes_microvms_through_vpc().then(|| "ENV MUSTER_IPV4_ONLY=1".into()),
        Some(format!("ENV HOME=/root MUSTER_RUNNER_KIND={}", forge.name)),
        Some("ENV MUSTER_HOOK_ADDRESS=0.0.0.0 MUSTER_METADATA_URL=http://169.254.169.254".into()),
        Some("ENV MUSTER_SYSRQ_TRIGGER=/proc/sysrq-trigger".into()),
        Some(format!("ENTRYPOINT [\"sh\", \"{guest}/main.sh\"]\nCMD []")),
    ];
    parts.into_iter().flatten().map(|part| part + "\n").collect()
}

/// Returns the same bytes for the same input, because a change to them starts a build.
pub fn archive(dockerfile: &str, certificates: Option<&str>) -> io::Result<Vec<u8>> {
    // The builder that `docker buildx create` starts does not take its resolver from the daemon.
    let buildkit = format!("[dns]\nnameservers = [\"{RESOLVER}\"]\n");
    let guest = GUEST.into_iter().chain(certificates.map(|pem| ("ca.pem", pem)));
    let files = [("Dockerfile".to_owned(), dockerfile), ("buildkitd.toml".to_owned(), &buildkit)];
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in files.into_iter().chain(guest.map(|(name, text)| (format!("guest/{name}"), text))) {
        zip.start_file(name, SimpleFileOptions::DEFAULT)?;
        zip.write_all(text.as_bytes())?;
    }
    Ok(zip.finish()?.into_inner())
}
