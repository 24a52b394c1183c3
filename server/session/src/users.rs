//! Users, what they may do, and the SCRAM verifiers that stand for their passwords.

use std::num::NonZeroU32;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{digest, hmac, pbkdf2};
use stardb_storage::{Change, PUBLIC, Snapshot, User};
use stardb_types::{Result, bail};

const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
/// The server repeats the iterations for each login to the console.
const MAX_ITERATIONS: u32 = 100_000;
const MAX_SALT_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    ReadOnly,
    /// May also write, as far as that has been granted.
    Restricted,
    ReadWrite,
    /// May also manage users.
    Administrator,
}

/// What SCRAM-SHA-256 needs to check a password (RFC 5802).
#[derive(Clone)]
pub struct Verifier {
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Verifier {
    pub fn new(password: &str) -> Self {
        Self::derive(password, &rand::random::<[u8; 16]>(), ITERATIONS)
    }

    /// The verifier of a user that CREATE USER made.
    pub fn of_user(catalog: &Snapshot, user: &str) -> Option<Self> {
        Self::parse(&catalog.users().get(user)?.verifier)
    }

    pub fn accepts(&self, password: &str) -> bool {
        // Both sides are salted hashes, so the time that comparing them takes gives nothing away.
        let same = |iterations| Self::derive(password, &self.salt, iterations).stored_key == self.stored_key;
        self.is_usable() && NonZeroU32::new(self.iterations).is_some_and(same)
    }

    fn is_usable(&self) -> bool {
        (1..=MAX_ITERATIONS).contains(&self.iterations) && self.salt.len() <= MAX_SALT_BYTES
    }

    fn derive(password: &str, salt: &[u8], iterations: NonZeroU32) -> Self {
        let mut salted = [0; 32];
        let prepared = stringprep::saslprep(password).unwrap_or(password.into());
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, prepared.as_bytes(), &mut salted);
        let key = |purpose: &[u8]| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &salted), purpose);
        Self {
            iterations: iterations.get(),
            salt: salt.into(),
            stored_key: digest::digest(&digest::SHA256, key(b"Client Key").as_ref()).as_ref().into(),
            server_key: key(b"Server Key").as_ref().into(),
        }
    }

    /// Reads PostgreSQL's text form, which is also what psql's `\password` sends.
    fn parse(text: &str) -> Option<Self> {
        let [iterations, salt, stored_key, server_key] =
            text.strip_prefix("SCRAM-SHA-256$")?.split([':', '$']).collect::<Vec<_>>().try_into().ok()?;
        let [salt, stored_key, server_key] =
            [salt, stored_key, server_key].map(|part| BASE64_STANDARD.decode(part).ok());
        Some(Self {
            iterations: iterations.parse().ok()?,
            salt: salt?,
            stored_key: stored_key?,
            server_key: server_key?,
        })
    }

    fn to_text(&self) -> String {
        let [salt, stored_key, server_key] =
            [&self.salt, &self.stored_key, &self.server_key].map(|part| BASE64_STANDARD.encode(part));
        format!("SCRAM-SHA-256${}:{salt}${stored_key}:{server_key}", self.iterations)
    }
}

/// The change for CREATE USER or ALTER USER.
pub(crate) fn put(
    catalog: &Snapshot,
    name: &str,
    create: bool,
    password: Option<&str>,
    read_only: Option<bool>,
    is_restricted: Option<bool>,
) -> Result<Change> {
    let existing = catalog.users().get(name);
    let verifier = match (create, existing, password) {
        (true, ..) if existing.is_some() || ["star", PUBLIC, "none"].contains(&name) => {
            bail!(DuplicateObject, "user \"{name}\" already exists")
        }
        (false, None, _) => bail!(UndefinedObject, "user \"{name}\" does not exist"),
        (_, Some(user), None) => user.verifier.clone(),
        (_, _, None | Some("")) => bail!(InvalidParameterValue, "a user needs a password"),
        (_, _, Some(password)) => match Verifier::parse(password).unwrap_or_else(|| Verifier::new(password)) {
            verifier if verifier.is_usable() => verifier.to_text(),
            _ => bail!(
                InvalidParameterValue,
                "a password verifier may have 1 to {MAX_ITERATIONS} iterations and a salt of {MAX_SALT_BYTES} bytes"
            ),
        },
    };
    let before = existing.cloned().unwrap_or_default();
    let read_only = read_only.unwrap_or(before.read_only);
    let is_restricted = is_restricted.unwrap_or(before.is_restricted);
    Ok(Change::AlterUser {
        from: existing.cloned(),
        to: User { name: name.to_owned(), verifier, read_only, is_restricted, ..before },
    })
}
