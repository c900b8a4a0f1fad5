-------------------------------- MODULE Tree --------------------------------
(* The manifest's edits, what each makes garbage, and the sweep's walk down  *)
(* the tree. Upload.tla shows that edits commit one at a time, so here an    *)
(* upload and its commit are one step, and a new leader only forgets.        *)
EXTENDS Guards, Integers, Sequences
CONSTANTS OffsetsMax, MergesMax

VARIABLES
    root,       \* The committed root.
    published,  \* The highest published root.
    store,      \* The fragments and index nodes in the bucket.
    garbage,    \* What the uploader will delete once it has published.
    mergesLeft
vars == <<root, published, store, garbage, mergesLeft>>

(* An entry stands for its object too. An index node holds two entries.      *)
Fragment(base, next) == [level |-> 0, base |-> base, next |-> next, children |-> <<>>]
IndexNode(left, right) ==
    [level |-> left.level + 1, base |-> left.base, next |-> right.next,
     children |-> <<left, right>>]

Items(entries) == {entries[i] : i \in DOMAIN entries}
Last == Len(root.entries)

RECURSIVE Named(_)
Named(entries) == UNION {{entry} \cup Named(entry.children) : entry \in Items(entries)}

Init ==
    /\ root = [start |-> 0, end |-> 0, entries |-> <<>>] /\ published = root
    /\ store = {} /\ garbage = {} /\ mergesLeft = MergesMax

(* Puts `new` in the place of entries `from..to`, and drops the expired.     *)
Splice(from, to, new, start, end) ==
    LET entries == SubSeq(root.entries, 1, from - 1) \o new \o SubSeq(root.entries, to + 1, Last)
        IsKept(entry) ==
            IF Guard("DropOnlyWhollyExpired") THEN entry.next > start ELSE entry.base >= start
    IN  root' = [start |-> start, end |-> end, entries |-> SelectSeq(entries, IsKept)]

Dropped(entries) == garbage' = garbage \cup (Items(entries) \ Items(root'.entries))

MustUnfold == Guard("UnfoldFirstIndexNode") /\ Last > 0 /\ root.entries[1].level > 0

Upload ==
    LET fragment == Fragment(root.end, root.end + 1) IN
    /\ ~MustUnfold /\ root.end < OffsetsMax
    /\ store' = store \cup {fragment}
    /\ Splice(Last + 1, Last, <<fragment>>, root.start, fragment.next)
    /\ UNCHANGED <<published, garbage, mergesLeft>>

(* Retention may put the start inside an entry, or beyond the end.           *)
Trim ==
    \E start \in root.start + 1 .. OffsetsMax :
        /\ Splice(1, 0, <<>>, start, IF start > root.end THEN start ELSE root.end)
        /\ Dropped(root.entries)
        /\ UNCHANGED <<published, store, mergesLeft>>

Merge ==
    /\ ~MustUnfold /\ Last >= 2 /\ mergesLeft > 0 /\ mergesLeft' = mergesLeft - 1
    /\ root.entries[Last - 1].level = 0 /\ root.entries[Last].level = 0
    /\ LET merged == Fragment(root.entries[Last - 1].base, root.end) IN
        /\ store' = store \cup {merged}
        /\ Splice(Last - 1, Last, <<merged>>, root.start, root.end)
    /\ Dropped(root.entries)
    /\ UNCHANGED published

(* The first entry is never folded, or it would be opened again at once.     *)
Fold ==
    /\ ~MustUnfold
    /\ \E i \in 2 .. Last - 1 :
        LET node == IndexNode(root.entries[i], root.entries[i + 1]) IN
        /\ root.entries[i].level = root.entries[i + 1].level
        /\ i = 2 \/ root.entries[i - 1].level # root.entries[i].level
        /\ store' = store \cup {node}
        /\ Splice(i, i + 1, <<node>>, root.start, root.end)
        /\ IF Guard("FoldDropsNothing") THEN UNCHANGED garbage ELSE Dropped(root.entries)
        /\ UNCHANGED <<published, mergesLeft>>

Unfold ==
    /\ MustUnfold /\ root.entries[1] \in store
    /\ Splice(1, 1, root.entries[1].children, root.start, root.end)
    /\ Dropped(root.entries \o root.entries[1].children)
    /\ UNCHANGED <<published, store, mergesLeft>>

(* A crash or an election after the root has gone up leaves the garbage.     *)
Publish ==
    /\ published # root /\ published' = root
    /\ store' \in {store \ garbage, store} /\ garbage' = {}
    /\ UNCHANGED <<root, mergesLeft>>

RECURSIVE IsNamed(_, _)
IsNamed(entries, object) ==
    \E entry \in Items(entries) :
        /\ entry.base <= object.base /\ object.base < entry.next
        /\ IF entry.level <= object.level THEN entry = object
           ELSE Guard("LookInsideIndexNodes") /\ IsNamed(entry.children, object)

Sweep ==
    /\ published = root
    /\ store' = {object \in store : IsNamed(published.entries, object)}
    /\ UNCHANGED <<root, published, garbage, mergesLeft>>

Progress == Unfold \/ Publish \/ Sweep
Next == Progress \/ Trim \/ Upload \/ Merge \/ Fold
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

RECURSIVE Serves(_, _)
Serves(entries, offset) ==
    \E entry \in Items(entries) :
        /\ entry.base <= offset /\ offset < entry.next /\ entry \in store
        /\ entry.level = 0 \/ Serves(entry.children, offset)

CommittedReadable == \A offset \in root.start .. root.end - 1 : Serves(root.entries, offset)

PublishedWhole == Named(published.entries) \subseteq store

OrphansGo ==
    <>[](store \subseteq {object \in Named(root.entries) : object.next > root.start})
=============================================================================
