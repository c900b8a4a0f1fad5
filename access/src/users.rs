//! The users who log in with a password.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Edit;
use crate::scram::{Credential, Hash, ITERATIONS};
use crate::secret::word;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// Tells a user from an earlier one of the same name.
    pub serial: u64,
    /// Never empty.
    pub credentials: BTreeMap<Hash, Credential>,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Users {
    by_name: BTreeMap<String, User>,
    /// Random, and set along with the first user.
    decoy_key: String,
}

impl Users {
    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&String, &User)> {
        self.by_name.iter()
    }

    /// The user's credential for `hash`, or the strongest credential if `hash` is `None`. If there
    /// is none, this returns a decoy that no password matches, and that looks the same at every
    /// attempt and on every node.
    pub fn credential(&self, name: &str, hash: Option<Hash>) -> Credential {
        let mut all = self.get(name).into_iter().flat_map(|user| user.credentials.values());
        let real = all.rfind(|it| hash.is_none_or(|hash| hash == it.hash));
        // The decoy is made even for a real user, so that timing does not reveal which users exist.
        let hash = hash.unwrap_or(Hash::Sha512);
        let salt = word(&hash.sign(self.decoy_key.as_bytes(), name.as_bytes()));
        let salted = crate::random_word();
        let decoy =
            Credential::of_salted(hash, salted.as_bytes(), salt.as_bytes(), *ITERATIONS.start());
        real.cloned().unwrap_or(decoy)
    }

    /// The user's serial, if the credential is still theirs.
    pub fn holder(&self, name: &str, credential: &Credential) -> Option<u64> {
        let user = self.get(name)?;
        (user.credentials.get(&credential.hash) == Some(credential)).then_some(user.serial)
    }

    /// An edit for each credential whose user had none of that hash in `old`.
    pub(crate) fn added_since(&self, old: &Users) -> Vec<Edit> {
        let mut edits = Vec::new();
        for (name, user) in &self.by_name {
            for (hash, credential) in &user.credentials {
                if !old.get(name).is_some_and(|old| old.credentials.contains_key(hash)) {
                    edits.push(Edit::PutCredential {
                        user: name.clone(),
                        credential: credential.clone(),
                        serial: user.serial,
                        decoy_key: self.decoy_key.clone(),
                    });
                }
            }
        }
        edits
    }

    pub(crate) fn put(&mut self, name: &str, credential: &Credential, serial: u64, key: &str) {
        if self.decoy_key.is_empty() {
            key.clone_into(&mut self.decoy_key);
        }
        let new = User { serial, credentials: BTreeMap::new() };
        let user = self.by_name.entry(name.to_owned()).or_insert(new);
        user.credentials.insert(credential.hash, credential.clone());
    }

    pub(crate) fn remove(&mut self, name: &str, hash: Hash) {
        let Some(user) = self.by_name.get_mut(name) else { return };
        user.credentials.remove(&hash);
        if user.credentials.is_empty() {
            self.by_name.remove(name);
        }
    }
}

impl std::fmt::Debug for Users {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.by_name.fmt(formatter)
    }
}
