//! Who a client is, what it may do, and how fast. The model is Kafka's.
//!
//! Nothing here touches a socket, a disk or a clock. No input panics, and no type prints a secret.
//!
//! | Module | Job |
//! |---|---|
//! | `state` | what a cluster stores, and the changes to it |
//! | `binding`, `acls`, `role` | one rule, the index that decides by them, and shorthands for them |
//! | `users`, `scram`, `sasl`, `gs2`, `token` | credentials, and the exchanges that prove them |
//! | `principal_mapping` | the user that a certificate's subject stands for |
//! | `quota` | the rate that applies to a client, and the meter that holds it to that |

mod acls;
mod binding;
mod gs2;
mod limits;
mod principal_mapping;
pub mod quota;
mod role;
pub mod sasl;
pub mod scram;
mod secret;
mod state;
pub mod token;
mod users;

pub use acls::{Acls, Actor};
pub use binding::{
    Binding, CLUSTER, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType,
    Search, WILDCARD, principal_of,
};
pub use limits::NAME_BYTES_MAX;
pub use principal_mapping::PrincipalMapping;
pub use role::Role;
pub use secret::{Secret, random_word};
pub use state::{Access, Change, Edit};
pub use users::{User, Users};
