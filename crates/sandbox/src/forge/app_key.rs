//! A GitHub App's key, made afresh by each process so that none is in the repository.

use std::sync::LazyLock;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::KeyPair as _;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::App;

pub struct AppKey(KeyPair);

impl AppKey {
    pub const APP_ID: u64 = 4242;

    pub fn shared() -> &'static Self {
        static KEY: LazyLock<AppKey> = LazyLock::new(|| AppKey(KeyPair::generate(KeySize::Rsa2048).unwrap()));
        &KEY
    }

    pub fn public(&self) -> App {
        App::from_der(Self::APP_ID, self.0.public_key().as_ref())
    }

    /// Returns the key in the form that GitHub hands out.
    pub fn pkcs1(&self) -> String {
        // PKCS#8 is PKCS#1 behind a header, whose length is fixed for keys of this size.
        Self::pem("RSA PRIVATE KEY", &self.0.as_der().unwrap().as_ref()[26..])
    }

    pub fn pkcs8(&self) -> String {
        Self::pem("PRIVATE KEY", self.0.as_der().unwrap().as_ref())
    }

    pub fn pem(label: &str, der: &[u8]) -> String {
        let lines: String = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
        format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
    }
}
