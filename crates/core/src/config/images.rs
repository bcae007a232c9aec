//! The keys that say what a pool's image is, and where it is pulled from.

use super::check::{is_arn, made_of};
use super::error::{Problem, require};
use super::{Forge, Pool};

const MAX_PACKAGES: usize = 200;

/// A private repository in ECR, which a role can pull from without a password.
pub struct EcrRepository<'a> {
    pub account: &'a str,
    pub region: &'a str,
    pub name: &'a str,
}

impl<'a> EcrRepository<'a> {
    pub fn of_image(image: &'a str) -> Option<Self> {
        let (host, path) = image.split_once('/')?;
        let name = path.split([':', '@']).next().filter(|name| made_of(name, 256, "-_./"))?;
        let ([account, "dkr", "ecr" | "ecr-fips", region, "amazonaws", ..]
        | [account, "dkr-ecr" | "dkr-ecr-fips", region, "on", ..]) = host.split('.').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        made_of(host, 255, "-.").then_some(Self { account, region, name })
    }
}

impl Pool {
    /// The name of the archive, beside the config that ships with the functions, from which a MicroVM pool's image is
    /// built.
    pub fn build_context_file(&self) -> String {
        format!("image-{}.zip", self.name)
    }

    /// The ARN of the secret with which `image` is pulled, if any. A registry would refuse another's password, and
    /// must not see it.
    pub fn credentials_for(&self, image: &str, forge: &Forge) -> Option<&str> {
        self.image_credentials.as_deref().filter(|_| possibly_private(self, forge).contains(&image))
    }
}

/// Returns the pool's images that are neither in ECR nor the forge's own.
fn possibly_private<'a>(pool: &'a Pool, forge: &Forge) -> Vec<&'a str> {
    let program = &forge.capabilities().runner_program;
    let is_official = |image: &str| {
        [program.default_image, program.default_runner_image]
            .iter()
            .any(|official| official.split([':', '@']).next() == image.split([':', '@']).next())
    };
    let images = [&pool.image, &pool.runner_image].into_iter().flatten().map(String::as_str);
    images.filter(|image| !is_official(image) && EcrRepository::of_image(image).is_none()).collect()
}

/// Returns the host of the image's registry, by the rule that Docker uses.
fn registry(image: &str) -> &str {
    let host = image.split_once('/').map(|(host, _)| host);
    host.filter(|host| host.contains(['.', ':']) || *host == "localhost").unwrap_or("docker.io")
}

pub(super) fn check(pool: &Pool, forge: &Forge) -> Result<(), Problem> {
    for (key, image) in [("image", &pool.image), ("runner_image", &pool.runner_image)] {
        require(
            image.as_ref().is_none_or(|image| made_of(image, 255, "-_.:/@")),
            key,
            "write it like \"ghcr.io/acme/runner:1\"",
        )?;
    }
    credentials(pool, forge)?;
    build(pool)
}

fn credentials(pool: &Pool, forge: &Forge) -> Result<(), Problem> {
    const KEY: &str = "image_credentials";
    let Some(arn) = &pool.image_credentials else { return Ok(()) };
    require(
        is_arn(arn, "secretsmanager"),
        KEY,
        "give the ARN of a Secrets Manager secret that holds a username and a password, never the password",
    )?;
    match possibly_private(pool, forge)[..] {
        [] => Err(Problem::at(
            KEY,
            "has no effect, as ECR and the forge's own images need no password; set `image` to the private one",
        )),
        [image, runner_image] if registry(image) != registry(runner_image) => Err(Problem::at(
            KEY,
            format!(
                "could be for {} or for {}; keep `image` and `runner_image` in one registry, or move one to ECR",
                registry(image),
                registry(runner_image)
            ),
        )),
        _ => Ok(()),
    }
}

fn build(pool: &Pool) -> Result<(), Problem> {
    for (key, is_set) in [("packages", !pool.packages.is_empty()), ("dockerfile", pool.dockerfile.is_some())]
    {
        require(
            pool.is_microvm() || !is_set,
            key,
            "Muster builds images only for MicroVMs; set compute = \"microvm\", or name a ready one in `image`",
        )?;
    }
    require(
        pool.packages.is_empty() || pool.dockerfile.is_none(),
        "packages",
        "adds to the default image, which `dockerfile` replaces; install them in that file",
    )?;
    require(pool.packages.len() <= MAX_PACKAGES, "packages", "list at most 200, or write a `dockerfile`")?;
    for package in &pool.packages {
        require(
            made_of(package, 100, "-+.:=~") && package.starts_with(|c: char| c.is_ascii_alphanumeric()),
            "packages",
            format!(
                "{package:?} is not the name of an Ubuntu package; write them like [\"libpq-dev\", \"ffmpeg\"], \
                 each in its own quotes"
            ),
        )?;
    }
    Ok(())
}
