//! A SAM project for one config, outside Muster's checkout.

use std::path::Path;

use crate::bundle::write_file;
use crate::{Bundle, Error};

const MAKEFILE: &str = concat!(
    "CHECKOUT = $$(cat checkout)\n\n",
    include_str!("functions.mk"),
    "\nbuild-ConfigLayer:\n\tcp bundle/* \"$$ARTIFACTS_DIR/\"\n",
);

/// Writes a project in which `sam build && sam deploy` deploys `bundle`, with the functions
/// compiled in `checkout`. Earlier files of the same names in `directory` are replaced.
pub fn write_sam_project(bundle: &Bundle, checkout: &Path, directory: &Path) -> Result<(), Error> {
    let checkout = checkout.canonicalize().map_err(Error::file("find", checkout))?;
    if !checkout.join("functions/webhook").is_dir() {
        return Err(Error::NotACheckout(checkout));
    }
    write_file(directory, "template.json", crate::render(bundle)?)?;
    write_file(directory, "samconfig.toml", sam_config(bundle))?;
    write_file(directory, "Makefile", MAKEFILE)?;
    // The checkout's path is in a file of its own, so that it needs no quoting for make or the shell.
    write_file(directory, "checkout", &*checkout.to_string_lossy())?;
    bundle.write(&directory.join("bundle"))
}

fn sam_config(bundle: &Bundle) -> String {
    let stack = &bundle.config.stack;
    let region = stack.region.as_ref().map(|region| format!("region = \"{region}\"\n")).unwrap_or_default();
    format!(
        "version = 0.1\n\n\
         [default.global.parameters]\n\
         stack_name = \"{}\"\n\
         {region}\n\
         [default.deploy.parameters]\n\
         capabilities = \"CAPABILITY_IAM\"\n\
         resolve_s3 = true\n\
         fail_on_empty_changeset = false\n",
        stack.name
    )
}
