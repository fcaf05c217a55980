//! A lane's limits, declared once for the `limit` call, the store and exports.

use serde::{Deserialize, Serialize, ser::SerializeMap};

use super::{
    Refusal, Setting, Span,
    fields::{Field, Fields},
};

macro_rules! limits {
    ($($field:ident: $type:ty,)*) => {
        /// The journal encodes these by position, so a new field needs a new format.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct Limits {
            $(pub $field: Option<$type>,)*
        }

        /// What a `limit` call changes. By default, nothing.
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        pub(crate) struct LimitChange {
            $(pub $field: Setting<$type>,)*
        }

        impl Limits {
            /// These limits, with `defaults` for each that is not set.
            pub(crate) fn or(self, defaults: Limits) -> Limits {
                Limits { $($field: self.$field.or(defaults.$field),)* }
            }

            /// For a field that is flattened into JSON: only the limits that are set.
            pub(super) fn serialize_set<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                let mut map = to.serialize_map(None)?;
                LimitChange::from(*self).write(&mut map)?;
                map.end()
            }
        }

        impl From<Limits> for LimitChange {
            fn from(limits: Limits) -> LimitChange {
                LimitChange { $($field: limits.$field.into(),)* }
            }
        }

        impl LimitChange {
            pub(super) const NAMES: &[&str] = &[$(stringify!($field)),*];

            pub fn apply(self, limits: &mut Limits) {
                $(self.$field.apply(&mut limits.$field);)*
            }

            pub(super) fn take(op: &str, fields: &mut Fields<'_>) -> Result<Box<Self>, Refusal> {
                Ok(Box::new(LimitChange { $($field: fields.take(op, stringify!($field))?),* }))
            }

            pub(super) fn write<M: SerializeMap>(&self, map: &mut M) -> Result<(), M::Error> {
                $(if !self.$field.is_omitted() {
                    map.serialize_entry(stringify!($field), &self.$field)?;
                })*
                Ok(())
            }

            #[cfg(test)]
            pub(super) fn describe(schema: &mut super::schema::Calls) {
                $(schema.field::<Setting<$type>>(stringify!($field));)*
            }
        }
    };
}

limits! {
    rate: f64,
    concurrency: u32,
    weight: u32,
    burst: f64,
    ordered: bool,
    budget: u64,
    budget_for: Span,
}
