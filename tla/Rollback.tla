------------------------------ MODULE Rollback ------------------------------
(* One partition whose disks go back to a snapshot, while the bucket keeps   *)
(* what was published since. All replicas are one disk here. The store may   *)
(* be down for any time, so nothing says when a check happens.               *)
(*                                                                           *)
(* Each edit puts one new fragment, with all records, in the place of the    *)
(* last. Records and fragments are numbered as they are made.                *)
EXTENDS Guards, Integers, Sequences
CONSTANTS RecordsMax, EditsMax

Root(version, records, names) ==
    [kind |-> "root", version |-> version, records |-> records, names |-> names]
Empty == Root(0, <<>>, {})

VARIABLES
    disk,        \* The acknowledged records, and the committed root.
    snapshots,   \* None, or one earlier value of `disk`.
    stage,       \* Of the process: "pending", "passed" or "refused".
    store,
    history,     \* The longest run of records that was ever published.
    faults,      \* Which kinds have happened.
    isReused,    \* A write was acknowledged at an offset that was published.
    records, edits
vars == <<disk, snapshots, stage, store, history, faults, isReused, records, edits>>

Roots == {key \in store : key.kind = "root"}
Highest ==
    IF Roots = {} THEN Empty
    ELSE CHOOSE root \in Roots : \A other \in Roots : other.version <= root.version
IsPrefix(a, b) == Len(a) <= Len(b) /\ a = SubSeq(b, 1, Len(a))
May(isGuarded) == stage = "passed" \/ (stage = "pending" /\ ~isGuarded)

Init ==
    /\ disk = [log |-> <<>>, root |-> Empty] /\ snapshots = {} /\ stage = "passed"
    /\ store = {} /\ history = <<>> /\ faults = {} /\ isReused = FALSE
    /\ records = 0 /\ edits = 0

Write ==
    /\ May(Guard("CheckBeforeWriting"))
    /\ records < RecordsMax /\ records' = records + 1
    /\ disk' = [disk EXCEPT !.log = Append(@, records)]
    /\ isReused' = (isReused \/ Len(disk.log) < Len(history))
    /\ UNCHANGED <<snapshots, stage, store, history, faults, edits>>

Edit ==
    LET fragment == [kind |-> "fragment", id |-> edits] IN
    /\ May(Guard("CheckBeforeEditing"))
    /\ edits < EditsMax /\ edits' = edits + 1
    /\ store' = store \cup {fragment}
    /\ disk' = [disk EXCEPT !.root = Root(@.version + 1, disk.log, {fragment})]
    /\ UNCHANGED <<snapshots, stage, history, faults, isReused, records>>

(* A root is created only if its version is free.                            *)
Publish ==
    /\ stage = "passed" /\ disk.root.version > 0
    /\ \A root \in Roots : root.version # disk.root.version
    /\ "lost root" \in faults => Guard("RepublishRoot")
    /\ store' = store \cup {disk.root}
    /\ history' = IF Len(disk.root.records) > Len(history) THEN disk.root.records ELSE history
    /\ UNCHANGED <<disk, snapshots, stage, faults, isReused, records, edits>>

(* It judges by a root that it has published. Upload.tla has the other rules.*)
Sweep ==
    /\ May(Guard("CheckBeforeSweeping"))
    /\ stage = "passed" => disk.root \in store
    /\ store' = {key \in store :
            IF key.kind = "root" THEN key.version >= disk.root.version ELSE key \in disk.root.names}
    /\ UNCHANGED <<disk, snapshots, stage, history, faults, isReused, records, edits>>

Check ==
    /\ stage = "pending"
    /\ \/ Highest.version <= disk.root.version /\ stage' = "passed" /\ UNCHANGED disk
       \/ Highest.version > disk.root.version /\ stage' = "refused" /\ UNCHANGED disk
       \* The only replica of a partition in a cluster goes on from the bucket's end.
       \/ /\ Highest.version > disk.root.version /\ Len(disk.log) <= Len(Highest.records)
          /\ stage' = "passed" /\ disk' = [log |-> Highest.records, root |-> Highest]
    /\ UNCHANGED <<snapshots, store, history, faults, isReused, records, edits>>

TakeSnapshot ==
    /\ snapshots = {} /\ snapshots' = {disk}
    /\ UNCHANGED <<disk, stage, store, history, faults, isReused, records, edits>>

(* A power cut takes back what `write.caching` has not synced. An edit is    *)
(* synced all the same, with the records before it.                          *)
PowerCut ==
    /\ "power cut" \notin faults /\ faults' = faults \cup {"power cut"}
    /\ stage' = "pending"
    /\ \/ UNCHANGED disk
       \/ disk' = [disk EXCEPT !.log = disk.root.records]
       \/ ~Guard("SyncEdits") /\ disk' \in snapshots
    /\ UNCHANGED <<snapshots, store, history, isReused, records, edits>>

(* With the roots gone as well, nothing would show what was published.       *)
RollBack ==
    /\ faults \cap {"rollback", "lost root"} = {} /\ faults' = faults \cup {"rollback"}
    /\ disk' \in snapshots /\ stage' = "pending"
    /\ UNCHANGED <<snapshots, store, history, isReused, records, edits>>

LoseRoots ==
    /\ faults \cap {"rollback", "lost root"} = {} /\ faults' = faults \cup {"lost root"}
    /\ store' = store \ Roots
    /\ UNCHANGED <<disk, snapshots, stage, history, isReused, records, edits>>

Next ==
    Write \/ Edit \/ Publish \/ Sweep \/ Check \/ TakeSnapshot \/ PowerCut \/ RollBack \/ LoseRoots
Spec == Init /\ [][Next]_vars /\ WF_vars(Check \/ Publish)

PublishedWhole == Highest.names \subseteq store

HistoryKept == (Roots # {} \/ "lost root" \notin faults) => IsPrefix(history, Highest.records)

NoOffsetReused == ~isReused

NoFalseAlarm == stage = "refused" => "rollback" \in faults

RootComesBack == <>[](stage = "refused" \/ IsPrefix(history, Highest.records))
=============================================================================
