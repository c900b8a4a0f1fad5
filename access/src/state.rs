//! What a cluster stores of users, ACLs and quotas. A change makes a new state, which shares with
//! the old one whatever it leaves alone.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::COUNT_MAX;
use crate::quota::{Entity, Flow, Quotas};
use crate::scram::{Credential, Hash};
use crate::{Acls, Binding, PatternType, Role, Users, WILDCARD, principal_of};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub users: Arc<Users>,
    pub acls: Arc<Acls>,
    pub quotas: Arc<Quotas>,
}

/// Each `decoy_key` is random, and the first is kept for [`Users::credential`].
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    AddAcls(Vec<Binding>),
    RemoveAcls(Vec<Binding>),
    Credentials {
        removed: Vec<(String, Hash)>,
        put: Vec<(String, Credential)>,
        decoy_key: String,
    },
    Quotas(Vec<(Entity, Flow, Option<u64>)>),
    /// Makes a user who may do everything, unless there are ACLs already.
    FirstAdmin {
        name: String,
        credentials: Vec<Credential>,
        decoy_key: String,
    },
}

/// One step of what a [`Change`] comes to. The catalog's log stores these, and applying one checks
/// nothing.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    AddAcl(Binding),
    RemoveAcl(Binding),
    /// `serial` is taken only by a new user, and `decoy_key` only with the first.
    PutCredential {
        user: String,
        credential: Credential,
        serial: u64,
        decoy_key: String,
    },
    RemoveCredential(String, Hash),
    SetQuota(Entity, Flow, Option<u64>),
}

impl Access {
    pub fn is_empty(&self) -> bool {
        *self == Access::default()
    }

    /// `serial` must differ from that of every earlier change. The error says what is past its limit.
    pub fn changed(&self, change: &Change, serial: u64) -> Result<Access, String> {
        let mut new = self.clone();
        self.edits(change, serial).into_iter().for_each(|edit| new.apply(edit));
        let counts = [
            ("users", new.users.iter().len()),
            ("ACLs", new.acls.count()),
            ("quotas", new.quotas.iter().count()),
        ];
        match counts.into_iter().find(|(_, count)| *count > COUNT_MAX) {
            Some((what, _)) => Err(format!("A cluster has at most {COUNT_MAX} {what}.")),
            None => Ok(new),
        }
    }

    /// The steps by which [`Access::changed`] makes the new state.
    pub fn edits(&self, change: &Change, serial: u64) -> Vec<Edit> {
        let put = |user: &str, credential: &Credential, decoy_key: &str| Edit::PutCredential {
            user: user.to_owned(),
            credential: credential.clone(),
            serial,
            decoy_key: decoy_key.to_owned(),
        };
        match change {
            Change::AddAcls(bindings) => bindings.iter().cloned().map(Edit::AddAcl).collect(),
            Change::RemoveAcls(bindings) => bindings.iter().cloned().map(Edit::RemoveAcl).collect(),
            Change::Credentials { removed, put: added, decoy_key } => {
                let added = added.iter().map(|(user, credential)| put(user, credential, decoy_key));
                let removed = removed.iter().cloned();
                added
                    .chain(removed.map(|(user, hash)| Edit::RemoveCredential(user, hash)))
                    .collect()
            }
            Change::Quotas(rates) => {
                let rates = rates.iter().cloned();
                rates.map(|(entity, flow, rate)| Edit::SetQuota(entity, flow, rate)).collect()
            }
            Change::FirstAdmin { .. } if self.acls.count() > 0 => Vec::new(),
            Change::FirstAdmin { name, credentials, decoy_key } => {
                let added = credentials.iter().map(|credential| put(name, credential, decoy_key));
                let acls =
                    Role::Admin.bindings(&principal_of(name), PatternType::Literal, WILDCARD);
                added.chain(acls.into_iter().map(Edit::AddAcl)).collect()
            }
        }
    }

    /// The steps that turn `old` into this state, unless one of its credentials has been removed or
    /// replaced since.
    pub fn edits_since(&self, old: &Access) -> Option<Vec<Edit>> {
        let mut edits = Vec::new();
        if self.users != old.users {
            edits = self.users.added_since(&old.users);
            let mut reached = old.clone();
            edits.iter().for_each(|edit| reached.apply(edit.clone()));
            if reached.users != self.users {
                return None;
            }
        }
        if self.acls != old.acls {
            edits.extend(old.acls.missing_from(&self.acls).into_iter().map(Edit::RemoveAcl));
            edits.extend(self.acls.missing_from(&old.acls).into_iter().map(Edit::AddAcl));
        }
        if self.quotas != old.quotas {
            let removed = old.quotas.missing_from(&self.quotas).into_iter();
            edits.extend(removed.map(|(entity, flow, _)| Edit::SetQuota(entity, flow, None)));
            let set = self.quotas.missing_from(&old.quotas).into_iter();
            edits.extend(set.map(|(entity, flow, rate)| Edit::SetQuota(entity, flow, Some(rate))));
        }
        Some(edits)
    }

    pub fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::AddAcl(binding) => Arc::make_mut(&mut self.acls).insert(binding),
            Edit::RemoveAcl(binding) => Arc::make_mut(&mut self.acls).remove(&binding),
            Edit::PutCredential { user, credential, serial, decoy_key } => {
                Arc::make_mut(&mut self.users).put(&user, &credential, serial, &decoy_key);
            }
            Edit::RemoveCredential(user, hash) => {
                Arc::make_mut(&mut self.users).remove(&user, hash)
            }
            Edit::SetQuota(entity, flow, rate) => {
                Arc::make_mut(&mut self.quotas).set(&entity, flow, rate);
            }
        }
    }
}

/// As the audit log shows it.
impl fmt::Debug for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts = |bindings: &[Binding]| Vec::from_iter(bindings.iter().map(Binding::to_string));
        match self {
            Change::AddAcls(bindings) => write!(formatter, "AddAcls {:?}", texts(bindings)),
            Change::RemoveAcls(bindings) => write!(formatter, "RemoveAcls {:?}", texts(bindings)),
            Change::Credentials { removed, put, .. } => {
                write!(formatter, "Credentials {{ removed: {removed:?}, put: {put:?} }}")
            }
            Change::Quotas(rates) => write!(formatter, "Quotas {rates:?}"),
            Change::FirstAdmin { name, .. } => write!(formatter, "FirstAdmin {name:?}"),
        }
    }
}
