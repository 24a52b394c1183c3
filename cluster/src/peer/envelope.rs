//! The headers by which nodes authenticate each other.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderMap, HeaderValue};
use ring::hmac;

use crate::placement::NodeId;

/// Nodes work together only if this is equal. It changes with any message or command.
const PROTOCOL: &str = "1";
const VERSION: &str = "stardb-protocol";
const ENVELOPE: &str = "stardb-envelope";
const PROOF: &str = "stardb-proof";

/// All zero for a request from outside a cluster.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Envelope {
    pub cluster: u64,
    pub from: NodeId,
    pub to: NodeId,
}

/// An envelope as it was sent, with a random number that ties the reply's proof to it.
pub(super) struct Seal(String);

impl Seal {
    fn message(&self, is_reply: bool) -> String {
        format!("{is_reply} {}", self.0)
    }

    pub fn prove(&self, key: &hmac::Key, is_reply: bool, headers: &mut HeaderMap) {
        let proof = BASE64_STANDARD.encode(hmac::sign(key, self.message(is_reply).as_bytes()));
        headers.extend(HeaderValue::from_str(&proof).map(|proof| (http::HeaderName::from_static(PROOF), proof)));
    }

    pub fn is_proven(&self, key: &hmac::Key, is_reply: bool, headers: &HeaderMap) -> bool {
        let proof = headers.get(PROOF).and_then(|proof| BASE64_STANDARD.decode(proof).ok());
        proof.is_some_and(|proof| hmac::verify(key, self.message(is_reply).as_bytes(), &proof).is_ok())
    }
}

impl Envelope {
    pub(super) fn seal(&self, key: &hmac::Key, headers: &mut HeaderMap) -> Seal {
        let seal = Seal(format!("{} {} {} {}", self.cluster, self.from, self.to, rand::random::<u64>()));
        headers.insert(VERSION, HeaderValue::from_static(PROTOCOL));
        headers.extend(HeaderValue::from_str(&seal.0).map(|text| (http::HeaderName::from_static(ENVELOPE), text)));
        seal.prove(key, false, headers);
        seal
    }

    /// Reads a request's envelope, or says why its sender is refused.
    pub(super) fn open(key: &hmac::Key, headers: &HeaderMap) -> Result<(Self, Seal), String> {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if text(VERSION) != PROTOCOL {
            return Err(format!("it speaks version {PROTOCOL} of the peer protocol, and the caller does not"));
        }
        let seal = Seal(text(ENVELOPE).to_owned());
        match seal.0.split(' ').map(str::parse).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[cluster, from, to, _]) if seal.is_proven(key, false, headers) => {
                Ok((Self { cluster, from, to }, seal))
            }
            _ => Err("it has another peer secret".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_version_and_secret_open_an_envelope() {
        let [key, other] = [b"a", b"b"].map(|secret| hmac::Key::new(hmac::HMAC_SHA256, secret));
        let mut headers = HeaderMap::new();
        let seal = Envelope { cluster: 7, from: 1, to: 2 }.seal(&key, &mut headers);
        assert_eq!(Envelope::open(&key, &headers).map(|(envelope, _)| envelope.to), Ok(2));
        assert!(!seal.is_proven(&key, true, &headers), "a request's proof is not a reply's");
        assert!(Envelope::open(&other, &headers).err().unwrap().contains("secret"));
        headers.insert(VERSION, HeaderValue::from_static("0"));
        assert!(Envelope::open(&key, &headers).err().unwrap().contains("version"));
    }
}
