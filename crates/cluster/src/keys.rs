//! The kind of key that every certificate of ours is made for.

use rcgen::KeyPair;

/// On P-256, which is as strong as the tunnel's cipher. With rcgen's default, P-384, signatures are
/// a third of all the work of a fleet's return, and an API server checks a client's certificate
/// again for each request. Stored keys on either curve are taken.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}
