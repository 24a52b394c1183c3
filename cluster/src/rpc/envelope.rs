//! The headers by which nodes authenticate each other.

use std::num::NonZeroU32;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderMap, HeaderValue};
use ring::{hmac, pbkdf2};

use crate::placement::NodeId;

/// Nodes work together only if this is equal. It changes with any message or command.
const PROTOCOL: &str = "2";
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

/// Why a request is not let in.
pub(super) enum Refusal {
    Unauthenticated(String),
    /// The request was signed for another process, or before the caller knew this process's instance.
    Stale,
}

impl Envelope {
    /// `receiver` is the instance that the receiver has last said it is. So a proof that someone gets by taking
    /// the port of a node that is down is of no use against that node.
    pub(super) fn seal(&self, key: &hmac::Key, receiver: u64, headers: &mut HeaderMap) -> Seal {
        let seal = Seal(format!("{} {} {} {receiver} {}", self.cluster, self.from, self.to, rand::random::<u64>()));
        headers.insert(VERSION, HeaderValue::from_static(PROTOCOL));
        headers.extend(HeaderValue::from_str(&seal.0).map(|text| (http::HeaderName::from_static(ENVELOPE), text)));
        seal.prove(key, false, headers);
        seal
    }

    pub(super) fn open(key: &hmac::Key, instance: u64, headers: &HeaderMap) -> Result<(Self, Seal), Refusal> {
        let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if text(VERSION) != PROTOCOL {
            return Err(Refusal::Unauthenticated(format!(
                "it speaks version {PROTOCOL} of the peer protocol, and the caller does not"
            )));
        }
        let seal = Seal(text(ENVELOPE).to_owned());
        match seal.0.split(' ').map(str::parse).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[cluster, from, to, receiver, _]) if seal.is_proven(key, false, headers) => {
                if receiver == instance {
                    Ok((Self { cluster, from, to }, seal))
                } else {
                    Err(Refusal::Stale)
                }
            }
            _ => Err(Refusal::Unauthenticated("it has another peer secret".to_owned())),
        }
    }
}

/// The secret may be a password, so each guess at it is made as slow as SCRAM makes one.
pub(super) fn key_of(secret: &str) -> hmac::Key {
    let mut key = [0; 32];
    let rounds = const { NonZeroU32::new(4096).unwrap() };
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, b"stardb peer", secret.as_bytes(), &mut key);
    hmac::Key::new(hmac::HMAC_SHA256, &key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_version_secret_and_receiver_open_an_envelope() {
        let key = key_of("a");
        let other = key_of("b");
        let mut headers = HeaderMap::new();
        let seal = Envelope { cluster: 7, from: 1, to: 2 }.seal(&key, 5, &mut headers);
        assert!(matches!(Envelope::open(&key, 5, &headers), Ok((Envelope { cluster: 7, from: 1, to: 2 }, _))));
        assert!(!seal.is_proven(&key, true, &headers), "a request's proof is not a reply's");
        assert!(matches!(Envelope::open(&key, 6, &headers), Err(Refusal::Stale)));
        assert!(
            matches!(Envelope::open(&other, 5, &headers), Err(Refusal::Unauthenticated(why)) if why.contains("secret"))
        );
        headers.insert(VERSION, HeaderValue::from_static("0"));
        assert!(
            matches!(Envelope::open(&key, 5, &headers), Err(Refusal::Unauthenticated(why)) if why.contains("version"))
        );
    }
}
