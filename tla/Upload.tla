------------------------------- MODULE Upload -------------------------------
(* Upload, commit, publish, delete and sweep in one partition, under         *)
(* elections, crashes and writes that land late.                             *)
(*                                                                           *)
(* Each edit puts one new object in the place of all that the root named,    *)
(* which makes the most garbage. Tree.tla has the real edits.                *)
EXTENDS Guards, Integers, Sequences
CONSTANTS UploadersMax, ObjectsMax, LateWritesMax

VARIABLES
    leader,     \* The newest uploader. They are numbered as they start.
    term,       \* Its term.
    uploaders,  \* The state of each that still runs, deposed or not.
    proposed,   \* Edits that Raft may yet commit, even more than once.
    root,       \* The committed root.
    store,      \* The objects and published roots in the bucket.
    late,       \* Writes that were given up on, and may yet land.
    objectsLeft, lateWritesLeft
raft == <<leader, term, proposed, root>>
bounds == <<objectsLeft, lateWritesLeft>>
vars == <<raft, uploaders, store, late, bounds>>

Root(version, names) == [kind |-> "root", version |-> version, names |-> names]
Roots == {key \in store : key.kind = "root"}
Running == DOMAIN uploaders

(* `pending` has the objects that are stored and yet to be committed, in     *)
(* order. `settled` has what the sweep judges by, once there is any.         *)
Fresh(inTerm, view) ==
    [term |-> inTerm, view |-> view, objects |-> 0, pending |-> <<>>,
     published |-> 0, garbage |-> {}, settled |-> {}]

IsCommitting(u) == u \in Running /\ uploaders[u].pending # <<>>
IsIdle(u) == u \in Running /\ uploaders[u].pending = <<>>

Init ==
    /\ leader = 1 /\ term = 1 /\ proposed = {} /\ root = Root(0, {})
    /\ uploaders = [u \in {1} |-> Fresh(1, root)]
    /\ store = {} /\ late = {}
    /\ objectsLeft = ObjectsMax /\ lateWritesLeft = LateWritesMax

(* After an election, or after a restart that resumes the term.              *)
Start(inTerm) ==
    /\ leader < UploadersMax
    /\ inTerm = term /\ Guard("EndBeforeResuming") => leader \notin Running
    /\ leader' = leader + 1 /\ term' = inTerm
    /\ proposed' = IF Guard("ApplyOwnEntryFirst") THEN {} ELSE proposed
    /\ uploaders' = [u \in Running \cup {leader'} |->
                        IF u = leader' THEN Fresh(inTerm, root) ELSE uploaders[u]]
    /\ UNCHANGED <<root, store, late, bounds>>

(* A crash, or the end of a term. The last leader stays.                     *)
Stop(u) ==
    /\ u \in Running /\ u < UploadersMax
    /\ uploaders' = [other \in Running \ {u} |-> uploaders[other]]
    /\ UNCHANGED <<raft, store, late, bounds>>

Stored(key) == store' = store \cup {key} /\ UNCHANGED <<late, lateWritesLeft>>
GivenUp(key) ==
    /\ lateWritesLeft > 0 /\ lateWritesLeft' = lateWritesLeft - 1
    /\ late' = late \cup {key} /\ UNCHANGED store

Land ==
    \E key \in late :
        /\ store' = store \cup {key} /\ late' = late \ {key}
        /\ UNCHANGED <<raft, uploaders, bounds>>

Upload(u) ==
    LET me == uploaders[u]
        object == [kind |-> "object", term |-> me.term, by |-> u, serial |-> me.objects]
        named == [uploaders EXCEPT ![u].objects = @ + 1]
        queued == [named EXCEPT ![u].pending = Append(@, object)]
    IN  /\ u \in Running
        /\ objectsLeft > 0 /\ objectsLeft' = objectsLeft - 1
        /\ \/ Stored(object) /\ uploaders' = queued
           \/ /\ GivenUp(object)
              /\ uploaders' = IF Guard("CommitOnlyStored") THEN named ELSE queued
        /\ UNCHANGED raft

(* The edit is written as the root that it should make.                      *)
Edit(u) == Root(uploaders[u].view.version + 1, {Head(uploaders[u].pending)})

Propose(u) ==
    /\ IsCommitting(u)
    /\ Guard("ProposeInOwnTerm") => u = leader
    /\ proposed' = proposed \cup {Edit(u)}
    /\ UNCHANGED <<leader, term, root, uploaders, store, late, bounds>>

Apply ==
    \E edit \in proposed :
        /\ edit.names # root.names
        /\ Guard("ApplyCurrentVersion") => edit.version = root.version + 1
        /\ root' = Root(root.version + 1, edit.names)
        /\ UNCHANGED <<leader, term, proposed, uploaders, store, late, bounds>>

(* The view moves on, which settles an edit in doubt one way or the other.   *)
Learn(u) ==
    LET me == uploaders[u] IN
    /\ u \in Running /\ me.view # root
    /\ uploaders' = [uploaders EXCEPT
            ![u].view = root,
            ![u].pending = IF IsCommitting(u) THEN Tail(@) ELSE @,
            ![u].garbage = IF IsCommitting(u) /\ root = Edit(u) THEN @ \cup me.view.names ELSE @]
    /\ UNCHANGED <<raft, store, late, bounds>>

IsPublished(u) == uploaders[u].published = uploaders[u].view.version

Publish(u) ==
    LET me == uploaders[u] IN
    /\ IsIdle(u) /\ ~IsPublished(u)
    /\ \/ /\ Stored(me.view)
          /\ uploaders' = [uploaders EXCEPT
                ![u].published = me.view.version,
                ![u].garbage = @ \cup {old \in Roots : old.version = me.published}]
       \/ GivenUp(me.view) /\ UNCHANGED uploaders
    /\ UNCHANGED <<raft, objectsLeft>>

Delete(u) ==
    /\ IsIdle(u)
    /\ Guard("PublishBeforeDeleting") => IsPublished(u)
    /\ store' = store \ uploaders[u].garbage
    /\ uploaders' = [uploaders EXCEPT ![u].garbage = {}]
    /\ UNCHANGED <<raft, late, bounds>>

(* A sweep takes a root to judge by, and may keep it for any length of time. *)
Settle(u) ==
    LET me == uploaders[u] IN
    /\ IsIdle(u) /\ me.garbage = {}
    /\ Guard("PublishBeforeSweeping") => IsPublished(u)
    /\ uploaders' = [uploaders EXCEPT
            ![u].settled = {[root |-> me.view, objects |-> me.objects]}]
    /\ UNCHANGED <<raft, store, late, bounds>>

IsSettled(u, object, settled) ==
    CASE object.term < uploaders[u].term -> TRUE
      [] object.term > uploaders[u].term -> ~Guard("SpareLaterTerms")
      [] object.by = u -> Guard("SpareOwnUploads") => object.serial < settled.objects
      [] OTHER -> Guard("SweepResumedTerm")

IsGarbage(u, key, settled) ==
    IF key.kind = "root" THEN key.version < settled.root.version
    ELSE IsSettled(u, key, settled) /\ key \notin settled.root.names

Sweep(u) ==
    /\ u \in Running
    /\ \E settled \in uploaders[u].settled :
        /\ store' = {key \in store : ~IsGarbage(u, key, settled)}
        /\ UNCHANGED <<raft, uploaders, late, bounds>>

Work(u) == Propose(u) \/ Learn(u) \/ Publish(u) \/ Delete(u) \/ Settle(u) \/ Sweep(u)

Progress ==
    \/ Apply
    \/ \E u \in Running : Work(u)
    \/ \E u \in Running \ {leader} : Stop(u)
    \/ leader \notin Running /\ (Start(term) \/ Start(term + 1))

Next ==
    \/ Start(term) \/ Start(term + 1) \/ Apply \/ Land
    \/ \E u \in 1 .. UploadersMax : Upload(u) \/ Work(u) \/ Stop(u)

(* Faults are bounded and no step can be undone, so one condition is enough. *)
Spec == Init /\ [][Next]_vars /\ WF_vars(Progress)

CommittedReadable == root.names \subseteq store

PublishedWhole ==
    \A highest \in Roots :
        (\A other \in Roots : other.version <= highest.version) => highest.names \subseteq store

OrphansGo == <>[](store \subseteq root.names \cup {root})
=============================================================================
