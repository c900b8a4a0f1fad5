//! Who a client is, and what it may do. Access is controlled once any listener authenticates.
//!
//! | Module | Job |
//! |---|---|
//! | `login`, `passwords`, `keyring` | checks passwords and tokens, and slows those who guess |
//! | `principal`, `authorizer` | who sent a request, and the one check that every API and route passes |
//! | `quotas`, `meters` | byte rates |
//! | `changes`, `audit` | changes to the catalog on a client's behalf, and the record of those, logins and denials |

mod audit;
mod authorizer;
mod changes;
mod keyring;
mod login;
mod meters;
mod passwords;
mod principal;
mod quotas;
mod security;
mod start;

pub use audit::{AUDIT_TARGET, AuditEvent};
pub use authorizer::{Authorizer, Subject};
pub use login::{LOGIN_TIME_MAX, LoginAttempt};
pub use meters::RateLimit;
pub use principal::Principal;
pub use quotas::BytesRead;
pub use security::{Security, SecurityConfig};
pub use start::start_security;
